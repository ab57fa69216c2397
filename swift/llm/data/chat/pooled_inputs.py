"""Turns a text, or a query with a document, into the tokens that a pooling model reads, in training and inference."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from swift.config.pooling.spec import PoolingSpec
from swift.llm.data.bad_rows import BAD_MEDIA, REFUSED_BY_TEMPLATE, BadRowError, counted_as
from swift.llm.data.chat.conversation import Conversation, Message
from swift.llm.data.chat.placeholders import attach_media, check_media
from swift.llm.data.chat.renderer import Renderer
from swift.llm.data.chat.spans import LabeledText
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.media_references import MARKS
from swift.llm.data.rows import Sequence

if TYPE_CHECKING:
    from swift.llm.data.media.files import MediaFiles
    from swift.llm.data.media.processor import MediaProcessor

# Qwen3-Reranker was trained on these words, and they suit any model that follows instructions.
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
USUAL_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_MOST_CHARACTERS_A_TOKEN = 256
_MOST_CUTS = 8


class TextTooLongError(Exception):
    def __init__(self, tokens: int = 0) -> None:
        self.tokens = tokens  # It is 0 for a text that is too long to count.


@dataclass(frozen=True)
class PooledInputs:
    """A pair is a user's message and then an assistant's. The tokenizer must not be used by two threads at once."""

    spec: PoolingSpec
    tokenizer: Any
    max_length: int
    truncation_strategy: str
    vision: MediaProcessor | None = None
    files: MediaFiles | None = None
    now: datetime = field(default_factory=datetime.now)

    def sequence(self, conversation: Conversation, prompt: str = "", source: str = "") -> Sequence:
        """Its one trained token is where a decoder's output is read. A system message takes the place of `prompt`."""
        if self.spec.task_type != "embedding":
            prompt = prompt or self.spec.prompt_for(None)
        with counted_as(BAD_MEDIA):
            check_media(conversation, self.vision)
        messages = tuple(map(self._countable, conversation.messages))
        if not self.spec.chat:
            return self._marked(Sequence(ids := self._plain(messages, prompt), np.zeros(len(ids), bool)))
        if prompt and messages[0].role != "system":
            messages = (Message("system", prompt), *messages)
        for _ in range(_MOST_CUTS):
            sequence = self._chat(replace(conversation, messages=messages), source)
            if (excess := len(sequence) - self.max_length) <= 0:
                return self._marked(sequence)
            if self.truncation_strategy == "delete":
                break
            messages = self._shortened(messages, excess)
        raise TextTooLongError(len(sequence))

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(ChatTemplate(self.tokenizer, self.now, self.vision))

    @cached_property
    def has_pair_template(self) -> bool:
        """Some rerankers come with a template that knows only the roles query and document."""

        def shows(*roles: str) -> bool:
            messages = [{"role": role, "content": f"The {role} text"} for role in roles]
            try:
                text = self.tokenizer.apply_chat_template(messages, tokenize=False)
            except Exception:  # A template may raise anything.
                return False
            return all(message["content"] in text for message in messages)

        return self.spec.ranks and shows("query", "document") and not shows("user", "assistant")

    def _countable(self, message: Message) -> Message:
        """A huge text is known to be too long without minutes of tokenizing."""
        if len(message.content) <= (most := _MOST_CHARACTERS_A_TOKEN * self.max_length):
            return message
        if self.truncation_strategy == "delete" or message.media:
            raise TextTooLongError
        is_left = self.truncation_strategy == "left"
        return replace(message, content=message.content[-most:] if is_left else message.content[:most])

    def _plain(self, messages: tuple[Message, ...], prompt: str) -> Any:
        if any(message.media for message in messages):
            raise BadRowError("images and videos need the chat template. Leave out --use_chat_template false.")
        if messages[0].role == "system":
            prompt, messages = f"{messages[0].content} ", messages[1:]
        *earlier, last = (message.content for message in messages)
        texts = (prompt + "\n".join(earlier), last) if earlier else (prompt + last,)
        ids = self.tokenizer(*texts, verbose=False)["input_ids"]
        if len(ids) > self.max_length:
            if self.truncation_strategy == "delete":
                raise TextTooLongError(len(ids))
            side, self.tokenizer.truncation_side = self.tokenizer.truncation_side, self.truncation_strategy
            ids = self.tokenizer(*texts, truncation="longest_first", max_length=self.max_length)["input_ids"]
            self.tokenizer.truncation_side = side
        if not ids:
            raise BadRowError("the text has no tokens.")
        return np.array(ids, np.int32)

    def _chat(self, conversation: Conversation, source: str) -> Sequence:
        with counted_as(REFUSED_BY_TEMPLATE):
            labeled = self._rendered(conversation)
        ids = np.array(self.tokenizer.encode(labeled.text, add_special_tokens=False, verbose=False), np.int32)
        sequence = Sequence(ids, np.zeros(len(ids), bool))
        if self.vision is None or self.files is None:
            return sequence
        with counted_as(BAD_MEDIA):
            return attach_media(sequence, labeled, self.vision, self.files, source)

    def _rendered(self, conversation: Conversation) -> LabeledText:
        spec, messages = self.spec, conversation.messages
        generates = spec.task_type == "generative_reranker"
        if self.has_pair_template:
            roles = {"user": "query", "assistant": "document"}
            pair = [{"role": roles.get(one.role, one.role), "content": one.content} for one in messages]
            return LabeledText(
                self.tokenizer.apply_chat_template(pair, tokenize=False, add_generation_prompt=generates), ()
            )
        if generates:
            options = {"enable_thinking": False, **conversation.template_options}
            return self._renderer.prompt(Conversation(_as_judgement(messages), template_options=options))
        opens_answer = spec.generation_prompt or (spec.task_type == "seq_cls" and messages[-1].role != "assistant")
        return self._renderer.prompt(conversation) if opens_answer else self._renderer.whole(conversation)

    def _shortened(self, messages: tuple[Message, ...], excess: int) -> tuple[Message, ...]:
        """Cuts the longest text rather than the tokens, so that the template's ending stays."""
        longest = max(messages, key=lambda message: len(message.content))
        encoding = self.tokenizer(longest.content, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = encoding["offset_mapping"]
        if not (cut := min(excess, max(len(offsets) // 2, len(offsets) - self.max_length // 2))):
            return messages
        is_left = self.truncation_strategy == "left"
        text = longest.content[offsets[cut - 1][1] :] if is_left else longest.content[: offsets[-cut][0]]
        if any(text.count(mark) != longest.content.count(mark) for mark in MARKS.values()):
            return messages
        return tuple(replace(one, content=text) if one is longest else one for one in messages)

    def _marked(self, sequence: Sequence) -> Sequence:
        """transformers' classifiers read a decoder at its last token that is not the padding token."""
        last = len(sequence.ids) - 1
        if self.spec.has_classifier and not self.spec.is_encoder:
            last = int(np.flatnonzero(sequence.ids != self.tokenizer.pad_token_id).max(initial=0))
        return replace(sequence, trained=np.arange(len(sequence.ids)) == last)


def _as_judgement(messages: tuple[Message, ...]) -> tuple[Message, Message]:
    has_own = messages[0].role == "system"
    *asked, document = messages[has_own:]
    instruction, query = messages[0].content if has_own else USUAL_INSTRUCTION, "\n".join(one.content for one in asked)
    text = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document.content}"
    media = tuple(item for message in messages for item in message.media)
    return Message("system", JUDGE), Message("user", text, media=media)
