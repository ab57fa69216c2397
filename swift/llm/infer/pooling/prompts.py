"""Turns texts and pairs into requests, with the code that tokenizes them for training, and asks the engines."""

import asyncio
import tempfile
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.data.chat.conversation import Conversation
from swift.llm.data.chat.pooled_inputs import PooledInputs, TextTooLongError
from swift.llm.data.store.inputs import read_system_prompt
from swift.llm.infer.messages import Prompt, Request, RequestError, Sampling
from swift.llm.infer.pooling.outputs import OutputReader, Values
from swift.llm.infer.prompts import PromptSettings, check_characters, encoded_media, media_files
from swift.llm.infer.supervision.pool import EnginePool
from swift.llm.infer.trained import Adapter
from swift.llm.model.loading.preprocessor import NO_LENGTH_LIMIT, Preprocessor
from swift.llm.model.loading.source import ModelSource

_FALLBACK_LENGTH = 4096


@dataclass(frozen=True, kw_only=True)
class PooledSettings(PromptSettings):
    reranker_use_activation: bool | None
    dimensions: int | None
    prompt_name: str | None


@dataclass(frozen=True)
class Text:
    content: Conversation | Sequence[int]  # Token ids are taken as they are.
    prompt_name: str | None = None


@dataclass(frozen=True)
class LengthLimit:
    tokens: int
    strategy: str


class PooledPrompter:
    """Builds the requests for one model, or for one adapter on it. Its methods may run in several threads."""

    def __init__(self, settings: PooledSettings, source: ModelSource, adapter: Adapter | None) -> None:
        assert source.pooling is not None
        self.spec, self._settings, self._adapter = source.pooling, settings, adapter
        self.preprocessor = preprocessor = Preprocessor.of(source, settings.media_limits, self.spec.chat)
        if self.spec.has_classifier and not self.spec.is_encoder:
            preprocessor.tokenizer.pad_token = _padding_token(source, adapter, preprocessor)
        self.system = read_system_prompt(settings.system)
        longest = min(preprocessor.max_length(settings.max_length), settings.context_length or NO_LENGTH_LIMIT)
        self.context = _FALLBACK_LENGTH if longest == NO_LENGTH_LIMIT else longest
        self.limit = LengthLimit(self.context, settings.truncation_strategy)
        self._inputs = PooledInputs(
            self.spec, preprocessor.tokenizer, self.context, self.limit.strategy, preprocessor.vision
        )
        self._tokenizing = threading.Lock()
        try:
            self._prompt(None)
            usual = OutputReader(self.spec, activation=not source.scores)
            self.outputs = self._changed(usual, settings.reranker_use_activation, settings.dimensions)
        except RequestError as error:
            raise UsageError(f"--{error}") from None

    def outputs_with(self, activation: bool | None = None, dimensions: int | None = None) -> OutputReader:
        return self._changed(self.outputs, activation, dimensions)

    def requests(self, label: str, texts: Iterable[Text], limit: LengthLimit | None = None) -> list[Request]:
        """Relative paths of media start beside the file in `label`."""
        inputs, limit = self._inputs, limit or self.limit
        with tempfile.TemporaryDirectory() if inputs.vision else nullcontext("") as scratch:
            if inputs.vision or limit != self.limit:
                files = replace(media_files(self._settings), downloads=Path(scratch))
                inputs = replace(inputs, max_length=limit.tokens, truncation_strategy=limit.strategy, files=files)
            try:
                return [self._request(label, self._prompt_of(text, inputs, label)) for text in texts]
            except TextTooLongError as error:
                tokens = f"{error.tokens:,}" if error.tokens else f"over {limit.tokens:,}"
                raise RequestError(
                    f"the text has {tokens} tokens, and max_length is {limit.tokens:,}. "
                    "Shorten it, or set --truncation_strategy to left or right.",
                    code="context_length_exceeded",
                ) from None

    def warmup(self) -> Request:
        ids = tuple(self.preprocessor.tokenizer.encode("Hello")[: self.context])
        return self._request("the start-up request", Prompt(ids, len(ids)))

    def _changed(self, outputs: OutputReader, activation: bool | None, dimensions: int | None) -> OutputReader:
        if (dimensions or 0) > (size := self.preprocessor.config.get_text_config().hidden_size):
            raise RequestError(f"dimensions is {dimensions}, and the model's vectors have {size}.")
        activation = outputs.activation if activation is None else activation
        return replace(outputs, activation=activation, dimensions=dimensions or outputs.dimensions)

    def _prompt(self, name: str | None) -> str:
        """Every embedding model takes the names query and document, even if it has no such prompts."""
        spec, name = self.spec, name or self._settings.prompt_name
        if spec.task_type != "embedding" or name is None:
            return spec.prompt_for(None)
        known = {"query": spec.prompt_for("query"), "document": spec.prompt_for("document"), **spec.prompts}
        if name not in known:
            raise RequestError(f"prompt_name {quote(name)} is not among the model's: {', '.join(known)}.")
        return known[name]

    def _prompt_of(self, text: Text, inputs: PooledInputs, source: str) -> Prompt:
        if not isinstance(text.content, Conversation):
            return self._of_ids(text.content, inputs)
        for message in text.content.messages:
            check_characters(message.content)
        with self._tokenizing:
            sequence = inputs.sequence(text.content, self._prompt(text.prompt_name), source)
        # Engines read a decoder's last token, so padding tokens after the one that training reads are left out.
        unread = int(sequence.trained[::-1].argmax())
        ids, length = tuple(sequence.ids[: len(sequence.ids) - unread].tolist()), len(sequence) - unread
        if sequence.attachment is None or inputs.vision is None:
            return Prompt(ids, length)
        media = tuple(encoded_media(one, inputs.vision, self._settings) for one in sequence.attachment.media)
        rendered = sequence.attachment.text.removesuffix((inputs.tokenizer.pad_token or "") * unread)
        return Prompt(ids, length, rendered, media)

    def _of_ids(self, ids: Sequence[int], inputs: PooledInputs) -> Prompt:
        size = min(len(inputs.tokenizer), getattr(self.preprocessor.config.get_text_config(), "vocab_size", 2**31))
        if not ids or min(ids) < 0 or max(ids) >= size:
            raise RequestError("the input is empty, or has a token that the model lacks.")
        if len(ids) > inputs.max_length and inputs.truncation_strategy == "delete":
            raise TextTooLongError(len(ids))
        kept = ids[-inputs.max_length :] if inputs.truncation_strategy == "left" else ids[: inputs.max_length]
        return Prompt(tuple(kept), len(kept))

    def _request(self, label: str, prompt: Prompt) -> Request:
        request = Request(label, prompt, Sampling(max_tokens=0), self._adapter.key if self._adapter else None)
        has_types = self._settings.on_vllm and self.spec.separator in prompt.ids[:-1]
        return replace(request, pair=self._as_pair(prompt.ids)) if has_types else request

    def _as_pair(self, ids: tuple[int, ...]) -> tuple[str, str]:
        """vLLM takes no token types. It works them out only for a pair of texts that a model of one output scores."""
        tokenizer, middle = self.preprocessor.tokenizer, ids.index(self.spec.separator)
        with self._tokenizing:
            pair = tokenizer.decode(ids[1:middle]), tokenizer.decode(ids[middle + 1 : -1])
            is_same = tuple(tokenizer(*pair, verbose=False)["input_ids"]) == ids
        if not (is_same and self.spec.has_classifier and len(self.spec.class_names) < 2):
            raise BadRowError("vLLM cannot be given the token types of this pair. Use --infer_backend transformers.")
        return pair


def _padding_token(source: ModelSource, adapter: Adapter | None, preprocessor: Preprocessor) -> Any:
    """A decoder's classifier is read at the last token that is not this one. It may have been trained without any."""
    if adapter:
        return replace(source, pooling=None).tokenizer().pad_token
    padding = getattr(preprocessor.config.get_text_config(), "pad_token_id", None)
    return preprocessor.tokenizer.convert_ids_to_tokens(padding) if padding is not None and padding >= 0 else None


async def pooled_values(pool: EnginePool, requests: Sequence[Request]) -> list[Values]:
    """No more are queued at once than the engines take, so that other callers get their turn."""
    turns = asyncio.Semaphore(pool.capacity)

    async def ask(request: Request) -> Values:
        async with turns:
            values = np.array((await pool.answer(request)).values, np.float64)
        if not np.isfinite(values).all():
            raise RequestError("the model's output is not finite. Try --torch_dtype float32.", 500)
        return values

    tasks = [asyncio.ensure_future(ask(request)) for request in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
