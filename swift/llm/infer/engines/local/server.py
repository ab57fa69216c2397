"""The engine's process. The model runs on the main thread, and the server on another."""

import asyncio
import base64
import hmac
import json
import os
import pickle
import queue
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from aiohttp import web

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.media.processor import MediaProcessor
from swift.llm.data.media_references import Media
from swift.llm.data.rows import Attachment, Sequence
from swift.llm.infer.engines.backends import KEY, EngineModel, EnginePlacement
from swift.llm.infer.engines.local.generation import Generation
from swift.llm.infer.engines.local.loading import load
from swift.llm.infer.engines.local.scheduler import Scheduler
from swift.llm.infer.messages import Piece, Sampling
from swift.llm.model.config import is_multimodal
from swift.system.malloc_tuning import reusing_freed_tensors

_GATHER = 0.02  # Seconds that an idle engine waits for the rest of a burst.


class EngineServer:
    def __init__(self, weights: EngineModel) -> None:
        source = weights.source
        processor = source.processor() if is_multimodal(source.config()) else None
        self._vision = MediaProcessor(processor, weights.limits) if processor else None
        self._tokenizer = source.tokenizer()
        self.arrivals: queue.SimpleQueue[Generation] = queue.SimpleQueue()

    async def listen(self, placement: EnginePlacement) -> None:
        app = web.Application(client_max_size=2**31)
        app.add_routes([web.get("/health", self._health), web.post("/generate", self._generate)])
        await (runner := web.AppRunner(app, handler_cancellation=True, access_log=None)).setup()
        await web.TCPSite(runner, placement.host, placement.port, backlog=1024).start()

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        if not hmac.compare_digest(request.headers.get("Authorization", ""), f"Bearer {os.environ[KEY]}"):
            raise web.HTTPUnauthorized
        body, loop, pieces = await request.json(), asyncio.get_running_loop(), asyncio.Queue[Piece]()
        try:
            prompt = await asyncio.to_thread(self._sequence, body["prompt"])
        except BadRowError as error:
            raise web.HTTPBadRequest(text=str(error)) from None

        def send(piece: Piece) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        generation = Generation(prompt, Sampling(**body["sampling"]), body["adapter"], self._tokenizer, send)
        self.arrivals.put(generation)
        try:
            await (response := web.StreamResponse()).prepare(request)
            while True:
                piece = await pieces.get()
                event = vars(piece) | {"tokens": [(token.text, token.logprob, token.top) for token in piece.tokens]}
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
                if piece.finish_reason:
                    return response
        finally:
            generation.done = True

    def _sequence(self, prompt: dict[str, Any]) -> Sequence:
        ids = np.array(prompt["ids"], np.int32)
        if not prompt["media"] or self._vision is None:
            return Sequence(ids, np.zeros(len(ids), bool))
        with tempfile.TemporaryDirectory() as scratch:
            media = []
            for number, shown in enumerate(prompt["media"]):
                paths = {Path(scratch, f"{number}-{frame}"): data for frame, data in enumerate(shown["files"])}
                for path, data in paths.items():
                    path.write_bytes(base64.b64decode(data))
                media.append(Media(shown["kind"], tuple(map(str, paths)), shown["in_frames"]))
            # There are no labels to carry over, so no text need be found again.
            attachment = Attachment(prompt["text"], tuple(media), (), 0)
            return self._vision.expand(Sequence(ids[:0], np.zeros(0, bool), attachment))


def main(path: Path) -> NoReturn:
    weights, placement = pickle.loads(path.read_bytes())
    path.unlink()
    try:
        scheduler, server = Scheduler(*load(weights, placement.share)), EngineServer(weights)
    except UsageError as error:
        print(f"\n{' '.join(str(error).split())}", flush=True)
        sys.exit(error.exit_code)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(server.listen(placement))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with reusing_freed_tensors():
        while True:
            was_idle = not scheduler.busy
            try:
                while True:
                    scheduler.add(server.arrivals.get(block=was_idle, timeout=_GATHER if scheduler.busy else None))
            except queue.Empty:
                scheduler.step()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
