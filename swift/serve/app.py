"""The routes of a model that generates text."""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web

from swift.llm.data.chat.conversation import Conversation, ParseOptions, parse_conversation
from swift.llm.infer.messages import Answer, Piece, Prompt, Request, RequestError
from swift.llm.infer.prompts import Prompter
from swift.serve.listening import Handler, read_body
from swift.serve.protocol import ChatBody, CompletionBody, RequestBody
from swift.serve.replies import ChatReplies, Json, Replies
from swift.serve.server import CHAT, COMPLETIONS, ModelServer, as_error


class OpenAIServer(ModelServer[Prompter]):
    def routes(self) -> dict[str, Handler]:
        return {CHAT: self.chat, COMPLETIONS: self.complete}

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
        with self._admitted(count):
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
                    for choice in replies.deltas(*pair):
                        await send(replies.chunk([choice]))
                if (error := answering.exception()) and response.prepared:
                    await send(as_error(error))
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
