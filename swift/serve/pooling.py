"""The routes of a classifier, an embedding model or a reranker."""

import asyncio
import base64
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import web

from swift.llm.data.chat.conversation import Conversation, ParseOptions, parse_conversation
from swift.llm.infer.messages import RequestError
from swift.llm.infer.pooling.outputs import Values
from swift.llm.infer.pooling.prompts import LengthLimit, PooledPrompter, Text, pooled_values
from swift.llm.infer.pooling.questions import ranked_texts
from swift.serve.listening import Handler, read_body
from swift.serve.pooling_protocol import (
    ClassifyBody,
    EmbeddingBody,
    Item,
    PairsBody,
    PooledBody,
    RerankBody,
    ScoreBody,
    TextsBody,
)
from swift.serve.protocol import ChatBody
from swift.serve.replies import Json
from swift.serve.server import CHAT, CLASSIFY, EMBEDDINGS, RERANK, SCORE, ModelServer

_NEED_GENERATION = ("stream", "logprobs", "response_format", "logit_bias")


class PoolingServer(ModelServer[PooledPrompter]):
    def routes(self) -> dict[str, Handler]:
        """All the models of a server are of one type."""
        spec, routes = next(iter(self._models.values())).spec, dict[str, Handler]()
        routes |= {EMBEDDINGS: self.embed} if spec.task_type == "embedding" else {CHAT: self.chat}
        if spec.has_classifier:
            routes[CLASSIFY] = self.classify
        if len(spec.class_names) < 2:
            routes |= dict.fromkeys(RERANK, self.rerank) | dict.fromkeys(SCORE, self.score)
        return routes

    async def embed(self, request: web.Request) -> web.Response:
        body = EmbeddingBody.read(await read_body(request))
        name, prompter = self._model(body.model)
        outputs = prompter.outputs_with(dimensions=body.dimensions)
        values, head = await self._read(name, body, partial(_texts, body, prompter.system, body.prompt_name))

        def encoded(vector: Values) -> object:
            is_base64 = body.encoding_format == "base64"
            return base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_base64 else vector.tolist()

        return _listed(head, [{"object": "embedding", "embedding": encoded(outputs.vector(one))} for one in values])

    async def classify(self, request: web.Request) -> web.Response:
        body = ClassifyBody.read(await read_body(request))
        name, prompter = self._model(body.model)
        outputs, names = prompter.outputs_with(body.use_activation), prompter.spec.class_names or ("LABEL_0",)
        values, head = await self._read(name, body, partial(_texts, body, prompter.system))
        data = [
            {"label": names[one.argmax()], "probs": outputs.probabilities(one).tolist(), "num_classes": len(one)}
            for one in values
        ]
        return _listed(head, data)

    async def score(self, request: web.Request) -> web.Response:
        body = ScoreBody.read(await read_body(request))
        queries, documents = _as_list(body.queries), _as_list(body.documents)
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries for {len(documents)} documents. Give one, or as many."
            )
        groups = [(queries[0], documents)] if len(queries) == 1 else [*zip(queries, zip(documents), strict=True)]
        scores, head = await self._scores(body, groups)
        return _listed(head, [{"object": "score", "score": score} for score in scores])

    async def rerank(self, request: web.Request) -> web.Response:
        body = RerankBody.read(await read_body(request))
        scores, head = await self._scores(body, [(body.query, documents := _as_list(body.documents))])
        results = []
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]:
            content = _content(documents[index])
            shown = {"document": {"text" if isinstance(content, str) else "multi_modal": content}}
            results.append(
                {"index": index, **(shown if body.return_documents else {}), "relevance_score": scores[index]}
            )
        return web.json_response(head | {"results": results})

    async def chat(self, request: web.Request) -> web.Response:
        """ms-swift's form, in which the content is no text. A reranker's document is the assistant's message."""
        body = ChatBody.read(await read_body(request))
        name, prompter = self._model(body.model)
        if field := next((field for field in _NEED_GENERATION if getattr(body, field)), "n" * (body.n > 1)):
            raise RequestError(f"{field}: it needs a model that generates text.")
        row = body.model_dump(include={"messages", "images", "videos", "tools", "chat_template_kwargs"})
        conversation = _parsed(row, prompter.system)
        if prompter.spec.ranks and [one.role for one in conversation.messages[-2:]] != ["user", "assistant"]:
            raise RequestError("messages: give the query as the user's message, and the document as the assistant's.")
        (values,), head = await self._read(name, PooledBody(), lambda: [Text(conversation)])
        response = prompter.outputs.response(values)
        message = {"role": "assistant", "content": [response] if prompter.spec.ranks else response}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
        return web.json_response(head | {"object": "chat.completion", "choices": [choice]})

    async def _scores(self, body: PairsBody, groups: Sequence[tuple[Item, Sequence[Item]]]) -> tuple[list[float], Json]:
        """Each group is a query with its documents. An embedding model gives their cosines."""
        name, prompter = self._model(body.model)
        spec, outputs = prompter.spec, prompter.outputs_with(body.use_activation)

        def texts() -> list[Text]:
            found = []
            for query, documents in groups:
                others = [_of_a_user(_content(one), prompter.system) for one in documents]
                found += ranked_texts(spec, _of_a_user(_content(query), body.instruction or prompter.system), others)
            return found

        values, head = await self._read(name, body, texts)
        if spec.task_type != "embedding":
            return [outputs.probabilities(one).item() for one in values], head
        vectors, scores = iter(values), []
        for (_, documents), query in zip(groups, vectors, strict=True):
            scores += [outputs.similarity(query, next(vectors)) for _ in documents]
        return scores, head

    async def _read(self, name: str, body: PooledBody, texts: Callable[[], list[Text]]) -> tuple[list[Values], Json]:
        """Returns the engine's values, and the fields that every reply has."""
        prompter, label = self._models[name], f"pool-{uuid.uuid4().hex}"
        with self._admitted(1):
            asked = await asyncio.to_thread(lambda: prompter.requests(label, texts(), _limit(body, prompter.limit)))
            with self._admitted(min(len(asked), self._pool.capacity) - 1):
                values = await pooled_values(self._pool, asked)
        self.metrics.count_tokens(tokens := sum(one.prompt.length for one in asked), 0)
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        return values, {"id": label, "created": int(time.time()), "model": name, "usage": usage}


def _limit(body: PooledBody, usual: LengthLimit) -> LengthLimit:
    """As in vLLM, -1 cuts texts to the model's own limit."""
    if (tokens := body.truncate_prompt_tokens) is None:
        return replace(usual, strategy=body.truncation_side) if "truncation_side" in body.model_fields_set else usual
    if not tokens or tokens > usual.tokens:
        raise RequestError(f"truncate_prompt_tokens: it takes -1, or 1 to the model's {usual.tokens:,}.")
    return LengthLimit(tokens if tokens > 0 else usual.tokens, body.truncation_side)


def _texts(body: TextsBody, system: str | None, prompt_name: str | None = None) -> list[Text]:
    if bool(body.input) == bool(body.messages):
        raise RequestError("Give either input or messages, and not empty.")
    items = _as_list(body.input or body.messages)
    if isinstance(items[0], dict):
        return [Text(_parsed({"messages": items}, system), prompt_name)]
    items = [items] if isinstance(items[0], int) else items
    return [Text(_of_a_user(item, system) if isinstance(item, str) else item, prompt_name) for item in items]


def _of_a_user(content: object, system: str | None) -> Conversation:
    return _parsed({"messages": [{"role": "user", "content": content}]}, system)


def _parsed(row: Json, system: str | None) -> Conversation:
    return parse_conversation(row, system, ParseOptions(needs_answer=False))


def _content(item: Item) -> object:
    return item if isinstance(item, str) else item.content


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _listed(head: Json, data: Sequence[Json]) -> web.Response:
    return web.json_response(head | {"object": "list", "data": [{"index": at, **one} for at, one in enumerate(data)]})
