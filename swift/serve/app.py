"""The HTTP routes, with the authentication, the limits and the error handling that they share."""

import asyncio
import hmac
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiohttp import web

from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.data.chat.conversation import Conversation, ParseOptions, parse_conversation
from swift.llm.infer.messages import Answer, Piece, Prompt, Request, RequestError
from swift.llm.infer.prompts import Prompter
from swift.llm.infer.supervision.pool import SET_ASIDE, EnginePool
from swift.serve.listening import Handler, read_body
from swift.serve.metrics import ServerMetrics
from swift.serve.protocol import ChatBody, CompletionBody, RequestBody
from swift.serve.replies import ChatReplies, Json, Replies, error_body

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    api_key: str | None = field(repr=False)
    max_queue: int
    max_logprobs: int
    max_request_mb: float


class OpenAIServer:
    def __init__(
        self, pool: EnginePool, models: Mapping[str, Prompter], settings: ServerSettings, log: Callable[[str], None]
    ) -> None:
        self._pool, self._models, self._settings, self._log = pool, models, settings, log
        self._started, self._in_flight, self.metrics = int(time.time()), 0, ServerMetrics(pool)
        most_bytes = int(settings.max_request_mb * 2**20)
        self.app = web.Application(middlewares=[self.handle_errors], client_max_size=most_bytes)
        self.app.router.add_get("/health", self.health)
        self.app.router.add_get("/metrics", self.metrics.show)
        self.app.router.add_get("/v1/models", self.list_models)
        self.app.router.add_get("/v1/models/{name:.+}", self.show_model)
        self.app.router.add_post("/v1/chat/completions", self.chat)
        self.app.router.add_post("/v1/completions", self.complete)

    @web.middleware
    async def handle_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        began, status = time.monotonic(), 499  # The status stays 499 if the client leaves.
        try:
            try:
                self._check_key(request)
                response = await handler(request)
            except Exception as error:
                response = web.json_response(_as_error(error), status=_status_of(error))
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

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = ChatBody.read(await read_body(request))
        name, prompter = self._model(body.model)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        tools = [] if body.tool_choice == "none" else body.tools
        row = body.model_dump(include={"messages", "images", "videos", "chat_template_kwargs"}) | {"tools": tools}
        conversation = parse_conversation(row, prompter.system, ParseOptions(needs_answer=False))
        parser_for = partial(prompter.parser, conversation, separates=body.separate_reasoning)
        replies = ChatReplies(name, body.logprobs, parser_for, None if body.parallel_tool_calls else 1)
        logprobs = body.top_logprobs if body.logprobs else None
        overrides = {"max_tokens": body.max_completion_tokens or body.max_tokens, "logprobs": logprobs}
        makers = [partial(prompter.of_conversation, conversation)]
        return await self._reply(request, body, replies, makers, overrides, conversation)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = CompletionBody.read(await read_body(request))
        name, prompter = self._model(body.model)
        makers = [
            partial(prompter.of_text, one) if isinstance(one, str) else partial(prompter.of_ids, one)
            for one in body.prompts
        ]
        overrides = {"max_tokens": body.max_tokens, "logprobs": body.logprobs}
        return await self._reply(request, body, Replies(name, body.logprobs is not None), makers, overrides)

    async def _reply(
        self,
        request: web.Request,
        body: RequestBody,
        replies: Replies,
        makers: list[Any],
        overrides: Json,
        conversation: Conversation | None = None,
    ) -> web.StreamResponse:
        count, most = body.n * len(makers), self._pool.capacity + self._settings.max_queue
        if (overrides["logprobs"] or 0) > self._settings.max_logprobs:
            raise RequestError(f"At most {self._settings.max_logprobs} alternatives are given for a token.")
        if count > most:
            raise RequestError(f"The request asks for {count} answers, and the server takes {most} at once.")
        if self._in_flight + count > most:
            raise RequestError("The queue is full. Try again later.", 429, "rate_limit_exceeded")
        self._in_flight += count
        try:
            prompter, constraints = self._models[replies.head["model"]], body.constraints()
            prompts = replies.prompts = [await asyncio.to_thread(make) for make in makers]
            separates = body.separate_reasoning if isinstance(body, ChatBody) else None
            replies.grammar = await prompter.grammar(constraints, conversation, prompts[0], separates, count)
            overrides |= {"grammar": replies.grammar, "logit_bias": constraints.logit_bias}
            asked = _requests(body, prompter, prompts, overrides, replies.head["id"])
            if body.stream:
                return await self._stream(request, replies, asked, bool(body.stream_options.include_usage))
            answers = await self._answers(asked)
            return web.json_response(replies.whole(answers, self._usage(prompts, answers)))
        finally:
            self._in_flight -= count

    async def _answers(self, asked: list[Request], notify: Callable[[int, Piece], None] | None = None) -> list[Answer]:
        tasks = [
            asyncio.ensure_future(self._pool.answer(one, notify and partial(notify, index)))
            for index, one in enumerate(asked)
        ]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _stream(
        self, request: web.Request, replies: Replies, asked: list[Request], with_usage: bool
    ) -> web.StreamResponse:
        """The response begins only with the first token, so that an early failure still gets its own HTTP status."""
        pieces = asyncio.Queue[tuple[int, Piece] | None]()
        answering = asyncio.ensure_future(self._answers(asked, lambda *pair: pieces.put_nowait(pair)))
        answering.add_done_callback(lambda _: pieces.put_nowait(None))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

        async def send(event: object) -> None:
            await response.prepare(request)
            await response.write(f"data: {json.dumps(event) if event else '[DONE]'}\n\n".encode())

        try:
            with suppress(ConnectionError):
                while pair := await pieces.get():
                    if choice := replies.delta(*pair):
                        await send(replies.chunk([choice]))
                if (error := answering.exception()) and response.prepared:
                    await send(_as_error(error))
                    return response
                usage = self._usage(replies.prompts, answering.result())
                if with_usage:
                    await send(replies.chunk([], usage=usage))
                await send(None)
            return response
        finally:
            answering.cancel()

    def _usage(self, prompts: Sequence[Prompt], answers: list[Answer]) -> Json:
        read, written = sum(prompt.length for prompt in prompts), sum(answer.generated for answer in answers)
        self.metrics.count_tokens(read, written)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _check_key(self, request: web.Request) -> None:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        wanted = (self._settings.api_key or "").encode()
        is_right = scheme.lower() == "bearer" and hmac.compare_digest(key.encode(errors="replace"), wanted)
        if wanted and request.path != "/health" and not is_right:
            raise RequestError("The API key is missing or wrong.", 401, "invalid_api_key")

    def _model(self, name: str | None) -> tuple[str, Prompter]:
        if (name := name or next(iter(self._models))) not in self._models:
            known = ", ".join(self._models)
            raise RequestError(f"There is no model {quote(name)}. There are: {known}.", 404, "model_not_found")
        return name, self._models[name]

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "swift"}


def _requests(
    body: RequestBody, prompter: Prompter, prompts: list[Prompt], overrides: Json, label: str
) -> list[Request]:
    as_given = {"temperature", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos"}
    overrides |= body.model_dump(include=as_given)
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    overrides["stop"] = (*prompter.sampling.stop, *filter(None, stops))
    overrides["top_k"] = body.top_k and min(max(0, body.top_k), len(prompter.preprocessor.tokenizer))
    overrides["top_p"] = None if body.top_p is None else max(body.top_p, 1e-6)
    seeds = [None if body.seed is None else (body.seed + index) % 2**63 for index in range(body.n)]
    return [prompter.request(label, prompt, seed=seed, **overrides) for prompt in prompts for seed in seeds]


def _status_of(error: BaseException) -> int:
    if isinstance(error, RequestError | web.HTTPException):
        return error.status
    return 400 if isinstance(error, BadRowError) else 500


def _as_error(error: BaseException) -> Json:
    if isinstance(error, RequestError | BadRowError | web.HTTPException):
        text = error.text or error.reason if isinstance(error, web.HTTPException) else str(error)
        return error_body(text, _status_of(error), error.code if isinstance(error, RequestError) else None)
    logger.warning("A request failed in the server: %r", error)
    return error_body("The server has failed on this request.", 500)
