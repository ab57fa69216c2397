"""The authentication, the limits and the error handling that all routes share."""

import hmac
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from aiohttp import web

from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.infer.messages import RequestError
from swift.llm.infer.supervision.pool import SET_ASIDE, EnginePool
from swift.serve.listening import Handler
from swift.serve.metrics import ServerMetrics
from swift.serve.replies import Json, error_body

logger = logging.getLogger(__name__)

P = TypeVar("P")

CHAT, COMPLETIONS, EMBEDDINGS, CLASSIFY = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/classify"
RERANK, SCORE = ("/rerank", "/v1/rerank", "/v2/rerank"), ("/score", "/v1/score")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    api_key: str | None = field(repr=False)
    max_queue: int
    max_logprobs: int
    max_request_mb: float


class ModelServer(ABC, Generic[P]):
    """`models` has the prompter for each name that a request may give."""

    def __init__(
        self, pool: EnginePool, models: Mapping[str, P], settings: ServerSettings, log: Callable[[str], None]
    ) -> None:
        self._pool, self._models, self._settings, self._log = pool, models, settings, log
        self._started, self._in_flight, self.metrics = int(time.time()), 0, ServerMetrics(pool)
        most_bytes = int(settings.max_request_mb * 2**20)
        self.app = web.Application(middlewares=[self.handle_errors], client_max_size=most_bytes)
        self.app.router.add_get("/health", self.health)
        self.app.router.add_get("/metrics", self.metrics.show)
        self.app.router.add_get("/v1/models", self.list_models)
        self.app.router.add_get("/v1/models/{name:.+}", self.show_model)
        own = self.routes()
        for path in (CHAT, COMPLETIONS, EMBEDDINGS, CLASSIFY, *RERANK, *SCORE):
            self.app.router.add_post(path, own.get(path, self._refuse))

    @abstractmethod
    def routes(self) -> dict[str, Handler]:
        """The routes that this type of model answers."""

    @web.middleware
    async def handle_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        began, status = time.monotonic(), 499  # The status stays 499 if the client leaves.
        try:
            try:
                self._check_key(request)
                response = await handler(request)
            except Exception as error:
                response = web.json_response(as_error(error), status=_status_of(error))
                if isinstance(error, RequestError) and error.code == SET_ASIDE:
                    response.headers["x-should-retry"] = "false"  # OpenAI's clients heed this.
                if isinstance(error, web.HTTPRequestTimeout):
                    response.force_close()
            status = response.status
            return response
        finally:
            if request.method == "POST":
                self.metrics.count_request(status, seconds := time.monotonic() - began)
                self._log(f"{request.remote} {request.path[:60]} {status} {seconds:.2f} s")

    async def health(self, request: web.Request) -> web.Response:
        ready, replicas = sum(replica.ready for replica in self._pool.replicas), len(self._pool.replicas)
        if not ready:
            raise RequestError("The engine has stalled or died, and is being started again.", 503)
        return web.json_response({"ready": ready, "replicas": replicas})

    async def list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(map(self._card, self._models))})

    async def show_model(self, request: web.Request) -> web.Response:
        return web.json_response(self._card(self._model(request.match_info["name"])[0]))

    async def _refuse(self, request: web.Request) -> web.Response:
        own = ", ".join(self.routes())
        raise RequestError(f"{request.path} is for another type of model. This one answers at {own}.", 404)

    @contextmanager
    def _admitted(self, count: int) -> Iterator[None]:
        if self._in_flight + count > self._pool.capacity + self._settings.max_queue:
            raise RequestError("The queue is full. Try again later.", 429, "rate_limit_exceeded")
        self._in_flight += count
        try:
            yield
        finally:
            self._in_flight -= count

    def _check_key(self, request: web.Request) -> None:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        wanted = (self._settings.api_key or "").encode()
        is_right = scheme.lower() == "bearer" and hmac.compare_digest(key.encode(errors="replace"), wanted)
        if wanted and request.path != "/health" and not is_right:
            raise RequestError("The API key is missing or wrong.", 401, "invalid_api_key")

    def _model(self, name: str | None) -> tuple[str, P]:
        if (name := name or next(iter(self._models))) not in self._models:
            known = ", ".join(self._models)
            raise RequestError(f"There is no model {quote(name)}. There are: {known}.", 404, "model_not_found")
        return name, self._models[name]

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "swift"}


def _status_of(error: BaseException) -> int:
    if isinstance(error, RequestError | web.HTTPException):
        return error.status
    return 400 if isinstance(error, BadRowError) else 500


def as_error(error: BaseException) -> Json:
    if isinstance(error, RequestError | BadRowError | web.HTTPException):
        text = error.text or error.reason if isinstance(error, web.HTTPException) else str(error)
        return error_body(text, _status_of(error), error.code if isinstance(error, RequestError) else None)
    logger.warning("A request failed in the server: %r", error)
    return error_body("The server has failed on this request.", 500)
