"""Turns conversations into requests, with the code that renders them for training."""

import base64
import io
import os
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from swift.config.media import MediaLimits
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import Conversation, Message
from swift.llm.data.chat.placeholders import attach_media, check_media
from swift.llm.data.chat.renderer import Renderer, chosen_tool_format
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.media.files import MediaFiles
from swift.llm.data.media.processor import MediaProcessor
from swift.llm.data.media_references import MARKS, Media
from swift.llm.data.rows import Sequence
from swift.llm.data.store.encoder import MOST_CHARACTERS_A_TOKEN
from swift.llm.data.store.inputs import read_system_prompt
from swift.llm.infer.constraints.grammars import AnswerForm, Grammar, Grammars
from swift.llm.infer.constraints.options import Constraints
from swift.llm.infer.messages import EncodedMedia, Prompt, Request, RequestError, Sampling
from swift.llm.infer.parsing.calls import HERMES, REACT, Syntax
from swift.llm.infer.parsing.parsers import Parsers
from swift.llm.infer.parsing.reply import ReplyParser
from swift.llm.infer.trained import Adapter, template_variables
from swift.llm.model.config import context_length
from swift.llm.model.loading.preprocessor import NO_LENGTH_LIMIT, Preprocessor
from swift.llm.model.loading.source import ModelSource

_FALLBACK_CONTEXT = 4096
_TEXT_CALLS: dict[str, Syntax] = {"hermes": HERMES, "react": REACT}


@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    use_chat_template: bool
    system: str | None
    agent_template: str | None
    enable_thinking: bool | None
    separates_reasoning: bool
    context_length: int | None
    max_length: int | None
    truncation_strategy: str
    media_limits: MediaLimits
    admits_images: bool
    on_vllm: bool
    serves_clients: bool
    allow_media_urls: bool = True
    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    stop_words: tuple[str, ...]


class Prompter:
    """Builds the requests for one model, or for one adapter on it. Its methods may run in several threads."""

    def __init__(
        self, settings: PromptSettings, source: ModelSource, adapter: Adapter | None, recorded: Mapping[str, Any]
    ) -> None:
        """`recorded` is the checkpoint's `args.json`."""
        self._settings, self.adapter = settings, adapter
        self.preprocessor = preprocessor = Preprocessor.of(source, settings.media_limits, settings.use_chat_template)
        self.system = read_system_prompt(settings.system)
        template = ChatTemplate(preprocessor.tokenizer, vision=preprocessor.vision)
        tool_format = chosen_tool_format(settings.agent_template, template)
        self._renderer = Renderer(template, not settings.use_chat_template, tool_format=tool_format)
        self._options = template_variables(recorded, template)
        if settings.enable_thinking is not None:
            self._options |= {"enable_thinking": settings.enable_thinking}
        self.parsers = Parsers(preprocessor.tokenizer, template if settings.use_chat_template else None)
        stated = settings.context_length or context_length(preprocessor.config)
        self.context = stated or max(_FALLBACK_CONTEXT, 2 * (settings.max_length or 0))
        self._limit = min(settings.max_length or NO_LENGTH_LIMIT, self.context - 1)
        self.sampling = _default_sampling(settings, source, preprocessor, template, self.context)
        self._hidden = _hidden_tokens(preprocessor.tokenizer, self.sampling.stop_token_ids)
        self._media_files = media_files(settings)
        self._tokenizing = threading.Lock()
        self._grammars = Grammars(preprocessor.tokenizer, self.sampling.stop_token_ids)
        self._template_reasons = self.parsers.markup.reasoning_close in str(preprocessor.tokenizer.chat_template)
        # A tokenizer may have tokens that the model lacks, unless the model is grown to fit it.
        rows = getattr(preprocessor.config.get_text_config(decoder=True), "vocab_size", None)
        size = len(preprocessor.tokenizer)
        self._vocabulary = size if source.overrides.new_tokens else min(size, rows or size)

    async def grammar(
        self,
        constraints: Constraints,
        conversation: Conversation | None,
        prompt: Prompt,
        separates: bool | None = None,
        answers: int = 1,
    ) -> Grammar | None:
        """Checks the constraints against the model. Returns None if they leave the answer's form free."""
        if unknown := [token for token, _ in constraints.logit_bias if token >= self._vocabulary]:
            raise RequestError(f"logit_bias: there is no token {unknown[0]}. The last is {self._vocabulary - 1}.")
        if constraints.schema is None and constraints.tool_choice != "required":
            return None
        form = self._form(conversation, prompt, separates) if conversation else AnswerForm()
        return await self._grammars.build(constraints, conversation.tools if conversation else (), form, answers)

    def request(self, label: str, prompt: Prompt, grammar: Grammar | None = None, **overrides: Any) -> Request:
        """Overrides that are None leave the default sampling as it is."""
        overrides["grammar"] = grammar and grammar.source
        sampling = replace(self.sampling, **{name: value for name, value in overrides.items() if value is not None})
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, self.context - prompt.length))
        decode = partial(self.preprocessor.tokenizer.decode, skip_special_tokens=sampling.skip_special_tokens)
        request = Request(label, prompt, sampling, self.adapter.key if self.adapter else None, decode, self._hidden)
        if grammar and sampling.ignore_eos:
            raise RequestError(
                "ignore_eos cannot go with response_format or a required tool call, which end an answer."
            )
        # A stop word may end an answer anywhere.
        return replace(request, is_complete=grammar.is_complete) if grammar and not sampling.stop else request

    def parser(
        self, conversation: Conversation, prompt: Prompt, separates: bool | None = None, grammar: Grammar | None = None
    ) -> ReplyParser:
        """Returns the parser of one answer. `separates` overrules --separate_reasoning."""
        if grammar:
            return grammar.parser()
        in_text = self._renderer.tool_format_for(conversation) is not None
        return self.parsers.for_answer(prompt.ids, conversation.tools, self._separates(separates), in_text)

    def of_conversation(self, conversation: Conversation, source: str = "") -> Prompt:
        """Relative paths of media start beside the file in `source`."""
        vision, options = self.preprocessor.vision, {**self._options, **conversation.template_options}
        check_media(conversation, vision)
        labeled = self._renderer.prompt(replace(conversation, template_options=options))
        ids = self._encode(labeled.text, add_special_tokens=False)
        if vision is None:
            return self.of_ids(ids)
        with tempfile.TemporaryDirectory() as scratch:
            files = replace(self._media_files, downloads=Path(scratch))
            plain = Sequence(np.array(ids), np.zeros(len(ids), bool))
            if (sequence := attach_media(plain, labeled, vision, files, source)).attachment is None:
                return self.of_ids(ids)
            if len(sequence) > self._limit:
                raise self._too_long(f"{len(sequence):,}", "Lower --max_pixels")
            return self.of_sequence(sequence)

    def of_sequence(self, sequence: Sequence) -> Prompt:
        """The sequence has been rendered, checked and truncated already."""
        text, media = (sequence.attachment.text, sequence.attachment.media) if sequence.attachment else ("", ())
        return Prompt(tuple(sequence.ids.tolist()), len(sequence), text, tuple(map(self._encoded, media)))

    def of_text(self, text: str) -> Prompt:
        return self.of_ids(self._encode(text, add_special_tokens=True))

    def of_ids(self, ids: list[int]) -> Prompt:
        if not ids or min(ids) < 0 or max(ids) >= len(self.preprocessor.tokenizer):
            raise RequestError("the prompt is empty, or has a token that the model lacks.")
        if len(ids) > self._limit and self._settings.truncation_strategy == "delete":
            raise self._too_long(f"{len(ids):,}", "Shorten it, or set --truncation_strategy to left or right")
        kept = ids[-self._limit :] if self._settings.truncation_strategy == "left" else ids[: self._limit]
        return Prompt(tuple(kept), len(kept))

    def warmup(self) -> Request:
        """Asks for two tokens, since decoding takes another path through an engine than prefill does."""
        prompt = self.of_ids(self._encode("Hello", add_special_tokens=False)[:1])
        if self.preprocessor.vision and self._settings.admits_images:
            question = Message("user", f"{MARKS['image']}What is this?", media=(Media("image"),))
            with suppress(RequestError):  # If this prompt is too long, every prompt with an image is.
                prompt = self.of_conversation(Conversation((question,)))
        return self.request("the start-up request", prompt, max_tokens=2, ignore_eos=True, temperature=0.0, stop=())

    def _form(self, conversation: Conversation, prompt: Prompt, separates: bool | None) -> AnswerForm:
        markup, in_text = self.parsers.markup, self._renderer.tool_format_for(conversation)
        calls = _TEXT_CALLS[in_text.name] if in_text else markup.calls or HERMES
        # Whoever asks for reasoning to be separated expects some, even if the template shows none.
        reasons = self._separates(separates) or self._template_reasons or not markup.has_think_tags
        # Where text has a header, reasoning closes as a new turn opens, and so does every prompt.
        is_closed = not markup.text_open and self.parsers.ends_in(prompt.ids, markup.reasoning_close)
        return AnswerForm(
            markup, calls, reasons and not is_closed, self.parsers.ends_in(prompt.ids, markup.reasoning_open)
        )

    def _separates(self, asked: bool | None) -> bool:
        return self._settings.separates_reasoning if asked is None else asked

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > (most := MOST_CHARACTERS_A_TOKEN * self._limit):
            if self._settings.truncation_strategy == "delete":
                raise self._too_long(f"over {self._limit:,}", "Shorten it")
            text = text[-most:] if self._settings.truncation_strategy == "left" else text[:most]
        check_characters(text)
        with self._tokenizing:
            return list(self.preprocessor.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _encoded(self, media: Media) -> EncodedMedia:
        assert self.preprocessor.vision is not None
        return encoded_media(media, self.preprocessor.vision, self._settings)

    def _too_long(self, tokens: str, remedy: str) -> RequestError:
        text = f"the prompt has {tokens} tokens, and max_length is {self._limit:,}. {remedy}."
        return RequestError(text, code="context_length_exceeded")


def media_files(settings: PromptSettings) -> MediaFiles:
    return MediaFiles(
        Path(),
        os.environ.get("ROOT_IMAGE_DIR"),
        settings.media_limits.url_timeout,
        reads_files=not settings.serves_clients,
        fetches_urls=settings.allow_media_urls,
    )


def encoded_media(media: Media, vision: MediaProcessor, settings: PromptSettings) -> EncodedMedia:
    """An image is decoded and sized here, so that every backend sees the pixels that training did."""
    if media.kind == "image":
        vision.image_as_cut(media).save(file := io.BytesIO(), "PNG", compress_level=1)
        return EncodedMedia("image", (base64.b64encode(file.getvalue()).decode(),))
    if settings.on_vllm:
        raise BadRowError("videos need --infer_backend transformers.")
    files = tuple(base64.b64encode(Path(path).read_bytes()).decode() for path in media.sources)
    return EncodedMedia("video", files, media.in_frames)


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRowError("the text has a lone surrogate, which is half of a character. Remove it.") from None


def _default_sampling(
    settings: PromptSettings, source: ModelSource, preprocessor: Preprocessor, template: ChatTemplate, context: int
) -> Sampling:
    own, _ = preprocessor.generation_config(source.folder, template.stops.tokens)
    ends = ends if isinstance(ends := own.get("eos_token_id", []), list) else [ends]

    def setting(name: str, usual: float) -> Any:
        return next(value for value in (getattr(settings, name), own.get(name), usual) if value is not None)

    return Sampling(
        max_tokens=settings.max_new_tokens or context,
        temperature=setting("temperature", 1.0) if own.get("do_sample") else settings.temperature or 0.0,
        top_k=max(0, setting("top_k", 0)),
        top_p=setting("top_p", 1.0),
        repetition_penalty=setting("repetition_penalty", 1.0),
        stop=tuple(filter(None, settings.stop_words)),
        stop_token_ids=tuple(sorted(ends)),
    )


def _hidden_tokens(tokenizer: Any, stop_ids: tuple[int, ...]) -> tuple[str, ...]:
    """Only added tokens are hidden, since the text of any other token may also be part of a word."""
    added = tokenizer.added_tokens_decoder
    return tuple(added[one].content for one in dict.fromkeys((*stop_ids, tokenizer.pad_token_id)) if one in added)
