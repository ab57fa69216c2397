"""The engine's process. The model runs on the main thread, and the server on another."""

import asyncio
import hmac
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.media.processor import MediaProcessor
from swift.llm.data.rows import Sequence
from swift.llm.infer.engines.backends import KEY, EngineModel, EnginePlacement, piece_as_event, request_from_body
from swift.llm.infer.engines.local.generation import Generation
from swift.llm.infer.engines.local.inputs import as_sequence
from swift.llm.infer.engines.local.scheduler import Scheduler
from swift.llm.infer.engines.local.token_masks import Matcher, Matchers
from swift.llm.infer.engines.local.updates import UpdatableModel
from swift.llm.infer.messages import Piece, Prompt
from swift.llm.model.config import is_multimodal
from swift.llm.model.structure import base_of
from swift.system.malloc_tuning import reusing_freed_tensors

_GATHER = 0.02  # Seconds that an idle engine waits for the rest of a burst.

Change = tuple[Callable[[], None], Future[None]]


class EngineServer:
    def __init__(self, weights: EngineModel, model: UpdatableModel) -> None:
        source, self._model = weights.source, model
        processor = source.processor() if is_multimodal(source.config()) else None
        self._vision = MediaProcessor(processor, weights.limits) if processor else None
        self._tokenizer = source.tokenizer()
        self._matchers = Matchers(self._tokenizer)
        self.arrivals: queue.SimpleQueue[Generation | Change] = queue.SimpleQueue()
        self._reading: dict[Prompt, asyncio.Future[Sequence]] = {}

    @property
    def routes(self) -> list[web.RouteDef]:
        return [web.post("/generate", self._generate), web.post("/{change:weights|sleep|wake_up}", self._change)]

    async def _change(self, request: web.Request) -> web.Response:
        change: Callable[[], None] = self._model.sleep if request.match_info["change"] == "sleep" else self._model.wake
        if request.match_info["change"] == "weights":
            body = await request.json()
            change = partial(self._model.update, Path(body["folder"]), body["is_adapter"])
        self.arrivals.put((change, done := Future[None]()))
        await asyncio.shield(asyncio.wrap_future(done))
        return web.Response()

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        asked, loop, pieces = (
            request_from_body(await request.json()),
            asyncio.get_running_loop(),
            asyncio.Queue[Piece](),
        )
        try:
            prompt = await self._read_once(asked.prompt)
            matcher = await self._matcher(asked.sampling.grammar)
        except BadRowError as error:
            raise web.HTTPBadRequest(text=str(error)) from None

        def send(piece: Piece) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        generation = Generation(prompt, asked.sampling, asked.adapter, self._tokenizer, send, matcher=matcher)
        self.arrivals.put(generation)
        try:
            await (response := web.StreamResponse()).prepare(request)
            while True:
                await response.write(piece_as_event(piece := await pieces.get()))
                if piece.finish_reason:
                    return response
        finally:
            generation.done = True

    async def _matcher(self, grammar: str | None) -> Matcher | None:
        try:
            return await asyncio.to_thread(self._matchers.new, grammar) if grammar else None
        except ValueError as error:
            raise web.HTTPBadRequest(text=f"this model's answers cannot be held to the schema: {error}") from None

    async def _read_once(self, prompt: Prompt) -> Sequence:
        """Requests that come together with the same media get the same sequence."""
        if not prompt.media:
            return as_sequence(prompt, self._vision)
        if prompt not in self._reading:
            self._reading[prompt] = asyncio.ensure_future(asyncio.to_thread(as_sequence, prompt, self._vision))
            forget = partial(asyncio.get_running_loop().call_later, _GATHER, self._reading.pop, prompt)
            self._reading[prompt].add_done_callback(lambda _: forget())
        return await asyncio.shield(self._reading[prompt])


@web.middleware
async def _with_key(request: web.Request, handler: Handler) -> web.StreamResponse:
    is_right = hmac.compare_digest(request.headers.get("Authorization", ""), f"Bearer {os.environ[KEY]}")
    if not is_right and request.path != "/health":
        raise web.HTTPUnauthorized
    return await handler(request)


async def _health(request: web.Request) -> web.Response:
    return web.Response()


def _listen(routes: list[web.RouteDef], placement: EnginePlacement) -> None:
    async def start() -> None:
        app = web.Application(client_max_size=2**31, middlewares=[_with_key])
        app.add_routes([web.get("/health", _health), *routes])
        await (runner := web.AppRunner(app, handler_cancellation=True, access_log=None)).setup()
        await web.TCPSite(runner, placement.host, placement.port, backlog=1024).start()

    (loop := asyncio.new_event_loop()).run_until_complete(start())
    threading.Thread(target=loop.run_forever, daemon=True).start()


def main(path: Path) -> NoReturn:
    weights, placement = pickle.loads(path.read_bytes())
    path.unlink()
    try:
        (_serve_pooled if weights.source.pooling else _serve)(weights, placement)
    except UsageError as error:
        print(f"\n{' '.join(str(error).split())}", flush=True)
        sys.exit(error.exit_code)


def _serve_pooled(weights: EngineModel, placement: EnginePlacement) -> NoReturn:
    from swift.llm.infer.engines.local.pooling import PoolingEngine  # Generation starts sooner without it.

    engine = PoolingEngine(weights, placement.share)
    _listen([web.post("/pooling", engine.pool)], placement)
    with reusing_freed_tensors():
        engine.run()


def _serve(weights: EngineModel, placement: EnginePlacement) -> NoReturn:
    model = UpdatableModel(weights, placement.share)
    scheduler, server = Scheduler(model.model, model.kv_capacity), EngineServer(weights, model)
    _listen(server.routes, placement)
    with reusing_freed_tensors():
        while True:
            was_idle = not scheduler.busy
            try:
                while True:
                    arrival = server.arrivals.get(block=was_idle, timeout=_GATHER if scheduler.busy else None)
                    if isinstance(arrival, Generation):
                        scheduler.add(arrival)
                        continue
                    del scheduler  # Only abandoned answers can be left, and their KV cache goes with them.
                    arrival[1].set_result(arrival[0]())
                    scheduler, was_idle = Scheduler(base_of(model.model), model.kv_capacity), True
            except queue.Empty:
                scheduler.step()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
