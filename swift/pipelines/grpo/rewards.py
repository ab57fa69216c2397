"""The driver's side of the rewards: which they are, their calls, and what follows when one fails."""

import asyncio
import itertools
import json
import logging
import math
from collections import defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift.config.errors import SwiftError, UsageError
from swift.config.rlhf.arguments import RLHFArguments
from swift.llm.model.config import is_classifier
from swift.llm.model.loading.overrides import ModelOverrides
from swift.llm.model.loading.source import ModelSource, find_model
from swift.llm.model.settings import SourceSettings
from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.grpo.reward_host import RewardHost
from swift.pipelines.grpo.reward_process import RewardCall, RewardOutcome, RewardSetup, described
from swift.pipelines.launch import REWARD_ROLE
from swift.pipelines.terminal import Terminal
from swift.pipelines.train.roles import Role
from swift.rewards import orms, rm_plugins
from swift.system.files import read_json, write_json
from swift.system.plugins import registered_as

logger = logging.getLogger(__name__)

_RECENT_CALLS = 100
_FEWEST_BAD_ROWS, _MOST_BAD_SHARE = 3, 0.1  # Failures beyond both of these stop a job that may skip them.


@dataclass(frozen=True)
class RewardFault:
    kind: str
    summary: str
    reward: str | None
    place: str
    row: str | None
    role: str = REWARD_ROLE


class RewardError(SwiftError):
    def __init__(self, fault: RewardFault, verdict: str) -> None:
        super().__init__(f"{fault.kind}: {fault.summary}\n{verdict}")
        self.exit_code = 3 if fault.kind == "stall" else 1


class RewardRole(Role):
    name = REWARD_ROLE

    def __init__(self, args: RLHFArguments) -> None:
        self._args, self._thread = args, ThreadPoolExecutor(1, "rewards")
        self._numbers = itertools.count()
        self._recent: defaultdict[int, deque[str | None]] = defaultdict(lambda: deque(maxlen=_RECENT_CALLS))
        self._new: list[list[RewardCall]] = []
        self._open: dict[int, asyncio.Future[RewardOutcome]] = {}
        self._host: Future[RewardHost] | None = None

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self._setup.rewards]

    @property
    def waiting(self) -> int:
        return len(self._open)

    def check(self) -> None:
        args = self._args
        plugins = ModelOverrides(plugins=ModelOverrides.of(args.settings(SourceSettings)).plugins)
        plugins.run_plugins()
        rewards = [described(key, registered_as(orms, key, "--reward_funcs")) for key in args.reward_funcs]
        for number, model in enumerate(args.reward_model):
            key = args.reward_model_plugin[number] if args.reward_model_plugin else "default"
            reward = described(key, registered_as(rm_plugins, key, "--reward_model_plugin"))
            rewards.append(replace(reward, name=Path(model).name, is_async=False, model=self._find(number, key)))
        names = [reward.name for reward in rewards]
        for index, name in enumerate(names):
            rewards[index] = replace(rewards[index], name=f"{name}_{index}" if name in names[:index] else name)
        self._setup = RewardSetup(tuple(rewards), plugins, args)

    def start(self, record: RunRecord, terminal: Terminal) -> None:
        def build() -> RewardHost:
            (host := RewardHost()).start(self._setup, record.folder / "logs")
            return host

        self._folder, self._host = record.folder, self._thread.submit(build)
        # A reward that cannot be built is found now, and the trainer will see the memory that reward models leave.
        while not self._host.result().is_ready():
            self._settle(self._exchange([]))

    def stop(self) -> None:
        self._host = None
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def serve(self) -> None:
        """Carries calls and outcomes until it is cancelled. `score` needs this to be running."""
        self._has_calls = asyncio.Event()
        try:
            while True:
                if not self._open:
                    self._has_calls.clear()
                    await self._has_calls.wait()
                new, self._new = self._new, []
                self._settle(await asyncio.wrap_future(self._thread.submit(self._exchange, new)))
        finally:
            self._new, self._open = [], {}

    async def score(
        self, source: str, completions: list[str], columns: Mapping[str, Any], trainer_state: object
    ) -> NDArray[np.float64]:
        """Returns a line for each completion of the row at `source`, with a column for each reward."""
        calls = [
            RewardCall(next(self._numbers), index, completions, columns, trainer_state)
            for index in range(len(self.names))
        ]
        outcomes = {call.number: asyncio.Future[RewardOutcome]() for call in calls}
        self._open |= outcomes
        self._new.append(calls)
        self._has_calls.set()

        async def values(call: RewardCall) -> tuple[float, ...]:
            outcome = await outcomes[call.number]
            self._recent[call.reward].append(source if outcome.fault else None)
            if outcome.fault:
                self._on_fault(call.reward, outcome, source)
            return outcome.values or (math.nan,) * len(completions)

        return np.array(await asyncio.gather(*map(values, calls))).T

    def _exchange(self, groups: list[list[RewardCall]]) -> list[RewardOutcome]:
        assert self._host is not None
        return self._host.result().exchange(groups)

    def _settle(self, outcomes: list[RewardOutcome]) -> None:
        for outcome in outcomes:
            if outcome.number is None and outcome.fault:
                summary = f"{outcome.fault}{f', at {outcome.place}' if outcome.place else ''}."
                fault = RewardFault("stall" if outcome.is_stall else "reward_error", summary, None, outcome.place, None)
                raise self._error(fault, "That was while it was being built, so it has scored nothing.")
            if outcome.number is not None and (waiting := self._open.pop(outcome.number, None)) and not waiting.done():
                waiting.set_result(outcome)

    def _on_fault(self, index: int, outcome: RewardOutcome, row: str) -> None:
        reward, recent = self._setup.rewards[index], self._recent[index]
        place = outcome.place or reward.place
        summary = f"The reward {reward.name} {outcome.fault}, at {place}, on the row {row}."
        fault = RewardFault("stall" if outcome.is_stall else "reward_error", summary, reward.name, place, row)
        if self._args.on_reward_error == "stop":
            raise self._error(fault, "To leave a reward out where it fails, add --on_reward_error skip.")
        failed = list(filter(None, recent))
        if len({*failed}) >= _FEWEST_BAD_ROWS and len(failed) > _MOST_BAD_SHARE * len(recent):
            raise self._error(
                fault, f"It has failed on {len(failed)} of its last {len(recent)} groups: too many to skip."
            )
        logger.warning("%s It is left out for that group.", summary)
        with (self._folder / "skipped_rewards.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(vars(fault)), file=file)

    def _error(self, fault: RewardFault, verdict: str) -> RewardError:
        with suppress(OSError):
            write_json(self._folder / "failure.json", vars(fault))
        return RewardError(fault, f"{verdict}\nWhat rewards print is in {self._folder / 'logs'}/reward-*.log")

    def _find(self, number: int, plugin: str) -> ModelSource:
        args, name = self._args, self._args.reward_model[number]
        revision = args.reward_model_revision[number] if args.reward_model_revision else None
        try:
            source = find_model(args.settings(SourceSettings, model=name, model_revision=revision), not args.dry_run)
        except UsageError as error:
            text = str(error).partition(" Give its base model")[0].replace("--model", "--reward_model")
            raise UsageError(text + " Merge it with `swift export --merge_lora true`." * ("LoRA" in text)) from None
        scores = is_classifier(read_json(source.folder / "config.json").get("architectures"))
        if plugin == ("genrm" if scores else "default"):
            remedy = "default" if scores else "genrm, or train a classifier with --rlhf_type rm"
            raise UsageError(
                f"--reward_model {name} is {'a' if scores else 'no'} classifier. Use --reward_model_plugin {remedy}."
            )
        return replace(source, overrides=ModelOverrides(plugins=source.overrides.plugins), scores=scores)
