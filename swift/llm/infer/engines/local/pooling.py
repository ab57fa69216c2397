"""The engine of a model that gives a class, a vector or a score. It answers as vLLM's `/pooling` does."""

import asyncio
import queue
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NoReturn

import numpy as np
import torch
from aiohttp import web

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.batching.micro_batch import collate
from swift.llm.data.media.processor import MediaProcessor
from swift.llm.data.rows import Expanded, Sequence
from swift.llm.infer.engines.backends import EngineModel, request_from_body
from swift.llm.infer.engines.local.inputs import as_sequence
from swift.llm.infer.engines.local.loading import AdapterSwitch, load
from swift.llm.model.config import is_multimodal
from swift.llm.model.objective import Objective
from swift.llm.tasks.pooling.seq_cls import SeqCls

_GATHER = 0.002  # Seconds that the engine waits for the next request of a burst.
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_LEAST_FILL = {"cpu": 0.8, "cuda": 0.5}  # No text of a batch is shorter than this share of its longest.


@dataclass(frozen=True)
class _Waiting:
    sequence: Sequence
    adapter: str | None
    values: Future[list[float]] = field(default_factory=Future)


class PoolingEngine:
    def __init__(self, weights: EngineModel, share: float) -> None:
        source, (model, _) = weights.source, load(weights, share)
        assert source.pooling is not None
        processor = source.processor() if is_multimodal(source.config()) else None
        self._vision = MediaProcessor(processor, weights.limits) if processor else None
        # Only the task's spec is used, since no loss is computed.
        self._objective, self._adapters = Objective(model, SeqCls(spec=source.pooling)).eval(), AdapterSwitch(model)
        self._device: torch.device = model.get_input_embeddings().weight.device
        self._arrivals: queue.SimpleQueue[_Waiting] = queue.SimpleQueue()

    async def pool(self, request: web.Request) -> web.Response:
        asked = request_from_body(await request.json())
        try:
            read = partial(as_sequence, asked.prompt, self._vision)
            sequence = await asyncio.to_thread(read) if asked.prompt.media else read()
        except BadRowError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        is_last = np.arange(len(sequence.ids)) == len(sequence.ids) - 1
        self._arrivals.put(waiting := _Waiting(replace(sequence, trained=is_last), asked.adapter))
        return web.json_response({"data": [{"data": await asyncio.wrap_future(waiting.values)}]})

    def run(self) -> NoReturn:
        while True:
            waiting = [self._arrivals.get()]
            with suppress(queue.Empty):
                while True:
                    waiting.append(self._arrivals.get(timeout=_GATHER))
            for batch in _by_length(waiting, self._device.type):
                if wanted := [one for one in batch if one.values.set_running_or_notify_cancel()]:
                    for one, values in zip(wanted, self._forward(wanted), strict=True):
                        one.values.set_result(values)

    def _forward(self, batch: list[_Waiting]) -> Any:
        inputs = collate([one.sequence for one in batch], padded=True).to(self._device)
        with self._adapters.using(batch[0].adapter), torch.inference_mode():
            return self._objective(inputs, returns="outputs")[0].tolist()


def _by_length(waiting: list[_Waiting], device: str) -> Iterator[list[_Waiting]]:
    """Texts of one adapter and of similar length share a batch, so that there is little padding."""

    def kind(one: _Waiting) -> tuple[str, int]:
        return one.adapter or "", id(one) if isinstance(one.sequence, Expanded) else 0

    for _, alike in groupby(sorted(waiting, key=lambda one: (kind(one), -len(one.sequence))), kind):
        batch: list[_Waiting] = []
        for one in alike:
            width = len(batch[0].sequence) if batch else 0
            if (len(batch) + 1) * width > _BATCH_TOKENS[device] or len(one.sequence) < _LEAST_FILL[device] * width:
                yield batch
                batch = []
            batch.append(one)
        yield batch
