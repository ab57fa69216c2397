"""`swift rollout`, which samples for a trainer elsewhere, and the trainer's side of its routes."""

import asyncio
import hmac
import json
import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from swift.config.errors import SwiftError, UsageError
from swift.config.rlhf.rollout import RolloutArguments
from swift.llm.infer.engines.backends import Command, OwnProtocol, piece_as_event, request_from_body
from swift.llm.infer.messages import Piece, Request, RequestError, Weights
from swift.llm.infer.supervision.pool import EnginePool
from swift.llm.infer.supervision.replica import LOST_WEIGHTS, Endpoint, EngineOutput, EngineStatus
from swift.llm.infer.trained import vllm_rank_limit
from swift.pipelines.infer.deploy import serve_engines
from swift.pipelines.infer.engines import Prompters
from swift.serve.listening import BODY_TIMEOUT, Handler, read_body

PROTOCOL_VERSION = 1
_NAME = r"{name:\w[\w-]*}"
_FILE = r"{file:\w[\w-]*\.(?:safetensors|json)}"
_HEARTBEAT = 0.5  # At most this often, a trainer is told that an answer has grown.
_PING = aiohttp.ClientTimeout(total=5)


def rollout(args: RolloutArguments) -> None:
    if args.output_dir:
        Path(args.output_dir).expanduser().mkdir(parents=True, exist_ok=True)
    # Engines on other nodes read the weights too, and they share --output_dir.
    parent = Path(args.output_dir).expanduser().resolve() if args.output_dir else None
    with tempfile.TemporaryDirectory(prefix=".weights-", dir=parent) as scratch:

        def build(
            args: Any, pool: EnginePool, prompters: Prompters, name: str, _: object
        ) -> tuple[web.Application, str]:
            return _RolloutRoutes(args, pool, Path(scratch)).app, f" samples from {name}"

        serve_engines(args, build)


class _RolloutRoutes:
    def __init__(self, args: RolloutArguments, pool: EnginePool, folder: Path) -> None:
        self._args, self._pool, self._folder = args, pool, folder
        self._weights: Weights | None = None
        self.app = web.Application(client_max_size=2**30, middlewares=[self._check_key])
        self.app.add_routes([web.get("/health", self._about), web.get("/rollout", self._about)])
        self.app.add_routes(
            [web.post(f"/weights/{_NAME}/{_FILE}", self._receive), web.post(f"/weights/{_NAME}", self._commit)]
        )
        self.app.add_routes([web.post("/generate", self._generate)])

    @web.middleware
    async def _check_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given, key = request.headers.get("Authorization", "").encode(errors="replace"), self._args.api_key
        if key and request.path != "/health" and not hmac.compare_digest(given, f"Bearer {key}".encode()):
            raise web.HTTPUnauthorized(text="The API key is missing or wrong.")
        return await handler(request)

    async def _about(self, request: web.Request) -> web.Response:
        args = self._args
        rank = vllm_rank_limit(args.vllm_max_lora_rank) if args.vllm_enable_lora else None
        about = {
            "version": PROTOCOL_VERSION,
            "on_vllm": args.on_vllm,
            "adapter_rank": rank,
            "capacity": self._pool.capacity,
        }
        return web.json_response(about)

    async def _receive(self, request: web.Request) -> web.Response:
        (folder := self._folder / request.match_info["name"]).mkdir(exist_ok=True)
        try:
            with (folder / request.match_info["file"]).open("wb") as file:
                while chunk := await asyncio.wait_for(request.content.readany(), BODY_TIMEOUT):
                    file.write(chunk)
        except OSError as error:
            raise web.HTTPBadRequest(text=f"The server cannot keep the weights in {folder}: {error}.") from None
        return web.Response()

    async def _commit(self, request: web.Request) -> web.Response:
        if not (folder := self._folder / request.match_info["name"]).is_dir():
            raise web.HTTPNotFound(text="No file of these weights has come.")
        self._weights = Weights(folder, (folder / "adapter_config.json").is_file())
        for other in {*self._folder.iterdir()} - {folder}:
            shutil.rmtree(other)
        return web.Response()

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            body = json.loads(await read_body(request))
            asked = replace(
                request_from_body(body), label=str(body["label"]), group=body["group"], weights=self._weights
            )
            if not self._weights or self._weights.folder.name != body["weights"]:
                return web.Response(status=LOST_WEIGHTS, text="The server has other weights.")
        except (ValueError, LookupError, TypeError) as error:
            raise web.HTTPBadRequest(text=f"This is no request of `swift rlhf`: {error!r}") from None
        await (response := web.StreamResponse()).prepare(request)
        has_grown = asyncio.Event()
        # The answer goes out whole, so an engine that is restarted here can begin it again.
        answering = asyncio.ensure_future(self._pool.answer(asked, lambda _: has_grown.set(), on_retry=lambda: None))
        try:
            while not (await asyncio.wait([answering], timeout=_HEARTBEAT))[0]:
                if has_grown.is_set():
                    has_grown.clear()
                    await response.write(piece_as_event(Piece()))
            answer = answering.result()
            whole = Piece(
                "", tuple(answer.tokens), answer.finish_reason, answer.generated, tuple(answer.ids), answer.engine
            )
            await response.write(piece_as_event(whole))
        except RequestError as error:
            event = {"error": {"message": str(error), "code": 400}}  # It has been retried here already.
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        finally:
            answering.cancel()
        return response


@dataclass
class RolloutServers(OwnProtocol):
    """Running servers, as both the `Backend` and the `Hosts` of a pool. Restarting one means waiting for it."""

    urls: tuple[str, ...]
    key: str = field(repr=False)
    timeout: float
    capacity: int = 1
    about: Mapping[str, Any] = field(default_factory=dict)

    def command(self, placement: object) -> tuple[list[str], dict[str, str]]:
        raise NotImplementedError("A rollout server is started by its user.")

    def ask(self, request: Request, streaming: bool) -> tuple[str, dict[str, Any]]:
        route, body = super().ask(request, streaming)
        return route, body | {
            "label": request.label,
            "group": request.group,
            "weights": request.weights and request.weights.folder.name,
        }

    def update(self, weights: Weights, held: Weights | None) -> list[Command]:
        route = f"/weights/{weights.folder.name}"
        files = (
            path for path in sorted(weights.folder.iterdir()) if re.search(r"^\w[\w-]*\.(safetensors|json)$", path.name)
        )
        return [*(Command(f"{route}/{path.name}", path) for path in files), Command(route)]

    async def start(self, replica: int) -> Endpoint:
        url, waited = self.urls[replica], 0.0
        while True:
            began = time.monotonic()
            with suppress(aiohttp.ClientConnectionError, TimeoutError):
                self.about = await self._ask_about(url)
                return Endpoint(url, self.key)
            await asyncio.sleep(_HEARTBEAT)
            # The event loop rests while the trainer works, and that time does not count.
            if (waited := waited + min(time.monotonic() - began, _HEARTBEAT + (_PING.total or 0))) > self.timeout:
                raise SwiftError(
                    f"No rollout server answered at {url} in {self.timeout:g} s (--vllm_server_timeout). "
                    "Start `swift rollout` there."
                )

    async def poll(self, replica: int) -> list[EngineStatus]:
        try:
            await self._ask_about(self.urls[replica])
        except aiohttp.ClientConnectorError:
            return [EngineStatus(self.urls[replica], "takes no connections any more")]
        except (aiohttp.ClientError, TimeoutError):
            pass  # The watch over its tokens decides.
        return [EngineStatus(self.urls[replica])]

    async def end(self, replica: int, with_stacks: bool) -> list[EngineOutput]:
        return []

    async def _ask_about(self, url: str) -> Mapping[str, Any]:
        try:
            async with aiohttp.request(
                "GET", f"{url}/rollout", headers={"Authorization": f"Bearer {self.key}"}, timeout=_PING
            ) as reply:
                if reply.status == web.HTTPUnauthorized.status_code:
                    raise UsageError(f"The rollout server at {url} wants another key. Set API_KEY.")
                about = await reply.json() if reply.content_type == "application/json" else {}
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise UsageError(f"{url} is no URL of a rollout server. Write it like http://HOST:8000.") from None
        if not isinstance(about, dict) or about.get("version") != PROTOCOL_VERSION:
            raise UsageError(f"What answers at {url} is not this release's `swift rollout`. Start that there.")
        return about
