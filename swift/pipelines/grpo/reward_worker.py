"""Watches one process that runs rewards, and replaces it when it hangs or dies."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from swift.pipelines.grpo.reward_process import (
    WHERE_ARE_YOU,
    Blocking,
    RewardCall,
    RewardOutcome,
    RewardSetup,
    no_answer,
    place_in,
    serve,
)
from swift.ray import environment
from swift.ray.lockstep import stacks
from swift.system import processes
from swift.system.child_process import ChildProcess

_ASYNC_CALLS = 256
_GRACE = 0.5  # An overdue process has this many seconds to say where it is.


class RewardWorker:
    """A process, and the calls that it has been sent, with their deadlines."""

    def __init__(self, setup: RewardSetup, rewards: list[int], log: Path) -> None:
        self._setup, self.rewards, self._log = setup, rewards, log
        self._is_async = setup.rewards[rewards[0]].is_async
        self._subject = f"A {setup.rewards[rewards[0]].noun}"
        self.retries: list[RewardCall] = []
        self._has_died_in: set[int] = set()
        self._sender = ThreadPoolExecutor(1)  # A process that hangs reads nothing, and must not block its watch.
        self._start()

    @property
    def has_room(self) -> bool:
        return self.is_ready and len(self._calls) < (_ASYNC_CALLS if self._is_async else 1)

    @property
    def is_idle(self) -> bool:
        return self.is_ready and not self._calls

    def send(self, call: RewardCall) -> None:
        # A process with an event loop reports its own overdue calls, unless one of them blocks that loop.
        self._calls[call.number] = call, time.monotonic() + self._setup.args.stall_timeout + self._is_async * 2 * _GRACE
        self._sender.submit(self.child.connection.send, call)  # If this fails, `collect` finds that it has died.

    def collect(self) -> list[RewardOutcome]:
        outcomes = []
        try:
            while self.child.connection.poll():
                if isinstance(outcome := self.child.connection.recv(), RewardOutcome):
                    self.is_ready = not outcome.fault or outcome.number is not None
                    self._calls.pop(outcome.number, None)  # type: ignore[arg-type]
                    outcomes.append(outcome)
        except (EOFError, OSError):
            return outcomes + self._after_death()
        deadlines = [deadline for _, deadline in self._calls.values()] if self.is_ready else [self._ready_by]
        if self.child.exit_code is not None:  # Its own children may hold the connection open.
            return outcomes + self._after_death()
        return outcomes + ([self._after_stall()] if deadlines and min(deadlines) < time.monotonic() else [])

    def close(self) -> None:
        self._kill()
        self._sender.shutdown(cancel_futures=True)
        self.child.connection.close()

    def _start(self) -> None:
        variables = environment.without_launchers(os.environ) | {"PYTHONUNBUFFERED": "1"}
        variables |= {name: os.environ[name] for name in ("LOCAL_RANK", environment.GROUP_MARK) if name in os.environ}
        self.child = ChildProcess(f"{serve.__module__}:serve", env=variables, log=self._log)
        self._sender.submit(self.child.connection.send, (self._setup, self.rewards))
        self._calls: dict[int, tuple[RewardCall, float]] = {}
        self._start_timeout = max(self._setup.args.stall_timeout, 60)
        if self._setup.rewards[self.rewards[0]].model:
            self._start_timeout = self._setup.args.ddp_timeout
        self.is_ready, self._ready_by = False, time.monotonic() + self._start_timeout

    def _kill(self) -> None:
        left = processes.descendants(self.child.process)
        self.child.close()
        processes.kill(left)

    def _replace(self) -> None:
        self._kill()
        self.retries += [call for call, _ in self._calls.values()]
        self._start()

    def _after_death(self) -> list[RewardOutcome]:
        """The cause may lie outside the reward, so a call is blamed only for the second death that it sees."""
        ending, place = f"ended its process with code {self.child.close(_GRACE)}", self._last_place()
        if not self.is_ready:
            return [RewardOutcome(None, fault=f"{self._subject} {ending}{self.child.last_lines(5)}", place=place)]
        blamed = self._has_died_in & self._calls.keys()
        self._has_died_in |= self._calls.keys()
        self._calls = {number: call for number, call in self._calls.items() if number not in blamed}
        self._replace()
        return [RewardOutcome(number, fault=f"{ending}, twice", place=place) for number in blamed]

    def _after_stall(self) -> RewardOutcome:
        number, deadline = next(iter(self._calls), None), time.monotonic() + _GRACE
        with suppress(psutil.Error, EOFError, OSError):
            self.child.process.send_signal(WHERE_ARE_YOU)
            while self.child.connection.poll(max(0, deadline - time.monotonic())):
                if isinstance(message := self.child.connection.recv(), Blocking):
                    number = message.number if message.number in self._calls else number
                    break
        place = self._last_place() or place_in(stacks.from_outside(self.child.process.pid))
        fault = no_answer(self._setup.args.stall_timeout)
        if number is None:
            fault = f"{self._subject} was not ready in {self._start_timeout:g} s"
            return RewardOutcome(None, (), fault, place, is_stall=True)
        del self._calls[number]
        self._replace()
        return RewardOutcome(number, (), fault, place, is_stall=True)

    def _last_place(self) -> str:
        return place_in(stacks.from_crash(self.child.log_tail()))
