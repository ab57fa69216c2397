"""Continuous batching: admits waiting answers as others finish, and advances each batch in turn."""

import time
from collections.abc import Iterator
from typing import Any

from swift.llm.data.rows import Expanded
from swift.llm.infer.engines.local.decode_batch import DecodeBatch, ModelRunner
from swift.llm.infer.engines.local.generation import Generation
from swift.llm.infer.engines.local.loading import AdapterSwitch

_LONGEST_WAIT = 0.5
_EXPECTED_TOKENS = 1024  # Few answers reach their token limit, so no more than this is reserved for one.
_PREFILL_TOKENS = {"cpu": 512, "cuda": 8192}


class Scheduler:
    """The KV cache may hold `kv_capacity` tokens."""

    def __init__(self, model: Any, kv_capacity: int, run: ModelRunner | None = None) -> None:
        self._run, self._kv_capacity = run or ModelRunner(model), kv_capacity
        self._batches: list[DecodeBatch] = []
        self._waiting: list[Generation] = []
        self._waiting_since = 0.0
        self._adapters = AdapterSwitch(self._run.model)

    @property
    def busy(self) -> bool:
        return bool(self._batches or self._waiting)

    def add(self, generation: Generation) -> None:
        self._waiting_since = self._waiting_since if self._waiting else time.monotonic()
        self._waiting.append(generation)

    def step(self) -> None:
        with self._run.without_gradients():
            self._step()

    def _step(self) -> None:
        self._preempt()
        newcomers = self._admit()
        for adapter in {member.adapter for member in newcomers} | {batch.adapter for batch in self._batches}:
            with self._adapters.using(adapter):
                self._prefill([member for member in newcomers if member.adapter == adapter])
                for batch in self._batches:
                    if batch.adapter == adapter:
                        batch.drop_finished()
                        if batch.members:
                            batch.advance()
        self._batches = [batch for batch in self._batches if not all(member.done for member in batch.members)]

    def _preempt(self) -> None:
        """If the answers have outgrown the KV cache, the newest go back to waiting."""
        while sum(len(batch.members) * batch.width for batch in self._batches) > self._kv_capacity:
            if len((fullest := max(self._batches, key=lambda batch: len(batch.members))).members) == 1:
                return
            for _ in range(len(fullest.members) // 4 or 1):
                self._waiting.insert(0, fullest.evict())

    def _admit(self) -> list[Generation]:
        """Merging batches copies the KV cache, so new requests wait briefly for each other."""
        self._waiting = [member for member in self._waiting if not member.done]
        running = [member for batch in self._batches for member in batch.members if not member.done]
        if len(self._waiting) <= len(running) // 8 and time.monotonic() - self._waiting_since < _LONGEST_WAIT:
            return []
        admitted: list[Generation] = []
        width = max((batch.width for batch in self._batches), default=0)
        for member in self._waiting:
            width, count = max(width, member.length), len(running) + len(admitted) + 1
            if count > 1 and count * (width + min(member.sampling.max_tokens, _EXPECTED_TOKENS)) > self._kv_capacity:
                break
            admitted.append(member)
        del self._waiting[: len(admitted)]
        self._waiting_since = time.monotonic()
        return admitted

    def _prefill(self, members: list[Generation]) -> None:
        begun = [DecodeBatch(self._run, groups) for groups in self._prefill_batches(members)]
        if begun and self._run.can_join:
            own = next((batch for batch in self._batches if batch.adapter == begun[0].adapter), None)
            (own or begun[0]).merge(begun if own else begun[1:])
            begun = [] if own else begun[:1]
        self._batches += begun

    def _prefill_batches(self, members: list[Generation]) -> Iterator[list[list[Generation]]]:
        """Equal prompts are prefilled once, and those of similar length together, so that there is little padding."""
        most = _PREFILL_TOKENS[self._run.device.type] * (1 if self._run.can_join else 8)
        groups: dict[object, list[Generation]] = {}
        for member in sorted(members, key=lambda member: -member.length):
            # A recurrent state cannot be copied to more rows.
            groups.setdefault(member.prefill_key if self._run.can_join else member, []).append(member)
        batch: list[list[Generation]] = []
        for group in groups.values():
            if isinstance(group[0].prompt, Expanded):
                yield [group]
                continue
            if batch and (len(batch) + 1) * batch[0][0].length > most:
                yield batch
                batch = []
            batch.append(group)
        yield from [batch] if batch else []
