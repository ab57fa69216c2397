"""The ranks of the reward role. Each keeps processes that run rewards, and replaces any that hangs or dies."""

import os
import time
from collections import deque
from multiprocessing.connection import wait
from pathlib import Path

from swift.pipelines.grpo.reward_process import (
    RewardCall,
    RewardOutcome,
    RewardSetup,
)
from swift.pipelines.grpo.reward_worker import RewardWorker
from swift.pipelines.launch import REWARD_ROLE
from swift.ray import RayHelper, signals

_POLL = 0.05
_MOST_WORKERS = 4


@RayHelper.worker(group=REWARD_ROLE)
class RewardHost:
    @RayHelper.function(group=REWARD_ROLE)
    def start(self, setup: RewardSetup, logs: Path) -> None:
        """Plain functions share some processes. Coroutines share one, and each reward model has its own."""
        signals.survive_job_sigterm()
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        rewards = dict(enumerate(setup.rewards))
        plain = [index for index, reward in rewards.items() if not reward.is_async and not reward.model]
        count = setup.args.reward_num_workers or min(_MOST_WORKERS, max(1, int(os.environ["OMP_NUM_THREADS"]) // 2))
        shares = [*[plain] * count, [index for index, reward in rewards.items() if reward.is_async]]
        shares += [[index] for index, reward in rewards.items() if reward.model]
        logs.mkdir(exist_ok=True)
        self._workers = [
            RewardWorker(setup, share, logs / f"reward-{self._rank}-{number}.log")
            for number, share in enumerate(filter(None, shares))
        ]
        self._waiting: dict[int, deque[RewardCall]] = {index: deque() for index in rewards}

    @RayHelper.function(group=REWARD_ROLE, collect=all)
    def is_ready(self) -> bool:
        return all(worker.is_ready for worker in self._workers)

    @RayHelper.function(group=REWARD_ROLE, collect="flatten")
    def exchange(self, groups: list[list[RewardCall]]) -> list[RewardOutcome]:
        """Takes the calls of new groups, and returns the outcomes that are there or come within a moment."""
        for calls in groups:
            for call in calls if calls[0].number // len(calls) % self._size == self._rank else ():
                self._waiting[call.reward].append(call)
        outcomes, deadline = list[RewardOutcome](), time.monotonic() + _POLL
        while True:
            for worker in self._workers:
                outcomes += worker.collect()
                self._feed(worker)
            is_idle = not any(self._waiting.values()) and all(worker.is_idle for worker in self._workers)
            if is_idle or any(one.fault for one in outcomes) or (left := deadline - time.monotonic()) <= 0:
                return outcomes
            wait([worker.child.connection for worker in self._workers], left)

    def _feed(self, worker: RewardWorker) -> None:
        while worker.retries:
            call = worker.retries.pop()
            self._waiting[call.reward].appendleft(call)
        while worker.has_room and (
            queues := [self._waiting[index] for index in worker.rewards if self._waiting[index]]
        ):
            worker.send(min(queues, key=lambda queue: queue[0].number).popleft())
