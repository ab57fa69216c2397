"""Lets waiting answers into the batch as others finish, and takes the cohorts in turn."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from swift.llm.data.rows import Expanded
from swift.llm.infer.engines.local.decode_batch import Cohort, Runner
from swift.llm.infer.engines.local.generation import Generation

_LONGEST_WAIT = 0.5
_FORESEEN_TOKENS = 1024  # Few answers use all that they may.
_TOKENS_A_PASS = {"cpu": 512, "cuda": 8192}


class Scheduler:
    """The cache may hold `room` tokens."""

    def __init__(self, model: Any, room: int) -> None:
        self._run, self._room = Runner(model), room
        self._cohorts: list[Cohort] = []
        self._waiting: list[Generation] = []
        self._waiting_since = 0.0
        self._active: str | None = None

    @property
    def busy(self) -> bool:
        return bool(self._cohorts or self._waiting)

    def add(self, generation: Generation) -> None:
        self._waiting_since = self._waiting_since if self._waiting else time.monotonic()
        self._waiting.append(generation)

    @torch.no_grad()
    def step(self) -> None:
        self._make_room()
        newcomers = self._admit()
        for adapter in {member.adapter for member in newcomers} | {cohort.adapter for cohort in self._cohorts}:
            with self._using(adapter):
                self._begin([member for member in newcomers if member.adapter == adapter])
                for cohort in self._cohorts:
                    if cohort.adapter == adapter:
                        cohort.shed()
                        if cohort.members:
                            cohort.advance()
        self._cohorts = [cohort for cohort in self._cohorts if not all(member.over for member in cohort.members)]

    def _make_room(self) -> None:
        """Where answers have grown longer than was foreseen, the newest wait again."""
        while sum(len(cohort.members) * cohort.width for cohort in self._cohorts) > self._room:
            if len((fullest := max(self._cohorts, key=lambda cohort: len(cohort.members))).members) == 1:
                return
            for _ in range(len(fullest.members) // 4 or 1):
                self._waiting.insert(0, fullest.evict())

    def _admit(self) -> list[Generation]:
        """Joining copies the cache, so newcomers wait a little for each other."""
        self._waiting = [member for member in self._waiting if not member.over]
        running = [member for cohort in self._cohorts for member in cohort.members if not member.over]
        if len(self._waiting) <= len(running) // 8 and time.monotonic() - self._waiting_since < _LONGEST_WAIT:
            return []
        admitted: list[Generation] = []
        width = max((cohort.width for cohort in self._cohorts), default=0)
        for member in self._waiting:
            width, count = max(width, member.length), len(running) + len(admitted) + 1
            if count > 1 and count * (width + min(member.sampling.max_tokens, _FORESEEN_TOKENS)) > self._room:
                break
            admitted.append(member)
        del self._waiting[: len(admitted)]
        self._waiting_since = time.monotonic()
        return admitted

    def _begin(self, members: list[Generation]) -> None:
        begun = [Cohort(self._run, group) for group in self._groups(members)]
        if begun and self._run.can_join:
            own = next((cohort for cohort in self._cohorts if cohort.adapter == begun[0].adapter), None)
            (own or begun[0]).absorb(begun if own else begun[1:])
            begun = [] if own else begun[:1]
        self._cohorts += begun

    def _groups(self, members: list[Generation]) -> Iterator[list[Generation]]:
        """Prompts of like length are read together, so that little is padding."""
        most = _TOKENS_A_PASS[self._run.device.type] * (1 if self._run.can_join else 8)
        group: list[Generation] = []
        for member in sorted(members, key=lambda member: -member.length):
            if isinstance(member.prompt, Expanded):
                yield [member]
                continue
            if group and (len(group) + 1) * group[0].length > most:
                yield group
                group = []
            group.append(member)
        yield from [group] if group else []

    def _using(self, adapter: str | None) -> AbstractContextManager[Any]:
        model = self._run.model
        if adapter is None:
            return model.disable_adapter() if model is not self._run.base else nullcontext()
        if adapter != self._active:
            model.set_adapter(adapter, inference_mode=True)
            self._active = adapter
        return nullcontext()
