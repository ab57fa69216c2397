"""Records -> rows, a batch at a time: the unit of work that can run in any process."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from swift.llm.data.bad_rows import BAD_MEDIA, REFUSED_BY_TEMPLATE, BadRowError, counted_as
from swift.llm.data.chat.conversation import Conversation, Json, Message, ParseOptions, parse_conversation
from swift.llm.data.chat.labels import split, tokenize, truncate
from swift.llm.data.chat.placeholders import attach_media, check_media
from swift.llm.data.chat.renderer import Renderer
from swift.llm.data.chat.self_cognition import SelfCognition
from swift.llm.data.chat.spans import LabeledText, TooLongError, Truncation
from swift.llm.data.media.labels import mask_media
from swift.llm.data.media_references import MARKS, Media, MediaKind
from swift.llm.data.readers.sources import Selection
from swift.llm.data.records import Record
from swift.llm.data.rows import Row, Sequence
from swift.llm.data.store import dropped_rows
from swift.llm.data.store.dropped_rows import Dropped

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from swift.llm.data.media.files import MediaFiles
    from swift.llm.data.media.processor import MediaProcessor

# No tokenizer makes one token of more, so a longer text is over max_length, and need not take minutes to show it.
MOST_CHARACTERS_A_TOKEN = 256


@dataclass(frozen=True)
class Kept:
    rows: tuple[Row, ...]
    """Several where a text was split."""
    control_token: str | None = None
    variables: tuple[Json, ...] = ()
    """The template variables of each answer."""


@dataclass(frozen=True)
class Encoded:
    outcomes: list[Kept | Dropped] = field(default_factory=list)
    """One for each record, in order."""
    notices: set[str] = field(default_factory=set)
    placeholders: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Rendered:
    labeled_texts: list[LabeledText]
    control_token: str | None


@dataclass(frozen=True)
class Encoder:
    tokenizer: PreTrainedTokenizerBase
    renderer: Renderer
    system: str | None
    parsing: ParseOptions
    self_cognition: SelfCognition
    max_length: int
    truncation_strategy: str
    vision: MediaProcessor | None = None
    files: MediaFiles | None = None

    def __call__(self, selections: list[Selection]) -> Encoded:
        encoded = Encoded()
        drafts = [self._read(selection.record, encoded) for selection in selections]
        labeled_texts = [labeled for draft in drafts if isinstance(draft, _Rendered) for labeled in draft.labeled_texts]
        sequences = iter(tokenize(labeled_texts, self.tokenizer))
        for selection, draft in zip(selections, drafts, strict=True):
            if isinstance(draft, _Rendered):
                encoded.outcomes.append(
                    self._finish(selection.record, draft, list(islice(sequences, len(draft.labeled_texts))))
                )
            else:
                encoded.outcomes.append(draft)
        return encoded

    def _read(self, record: Record, encoded: Encoded) -> _Rendered | Dropped:
        try:
            conversation, flags = self.self_cognition.fill(
                parse_conversation(record.decode(), self.system, self.parsing)
            )
            with counted_as(BAD_MEDIA):
                check_media(conversation, self.vision)
            with counted_as(REFUSED_BY_TEMPLATE):
                labeled_texts = self._render(
                    conversation, Truncation(self.max_length, self.truncation_strategy, self._count)
                )
        except TooLongError:
            return Dropped(record.source, dropped_rows.TOO_LONG)
        except BadRowError as error:
            return Dropped.unreadable(record, error)
        encoded.placeholders.update(flags)
        if self.system and conversation.is_plain_text:
            encoded.notices.add("--system has no effect on rows without a question.")
        encoded.notices.update(self.renderer.notices(conversation))
        longest = max((len(labeled.text) for labeled in labeled_texts), default=0)
        if self.truncation_strategy == "delete" and longest > MOST_CHARACTERS_A_TOKEN * self.max_length:
            return Dropped(record.source, dropped_rows.TOO_LONG)
        return _Rendered(labeled_texts, self.renderer.template.control_token_in(conversation))

    def _finish(self, record: Record, draft: _Rendered, sequences: list[Sequence]) -> Kept | Dropped:
        try:
            with counted_as(BAD_MEDIA):
                sequences = [
                    self._attach(*pair, record.source) for pair in zip(sequences, draft.labeled_texts, strict=True)
                ]
        except BadRowError as error:
            return Dropped.unreadable(record, error)
        rows = self._fit(sequences, record.source)
        variables = tuple(one for labeled in draft.labeled_texts for one in labeled.variables)
        return rows if isinstance(rows, Dropped) else Kept(rows, draft.control_token, variables)

    def dummy(self, kind: MediaKind) -> Sequence:
        """A short chat about a blank image or video."""
        question = Message("user", f"{MARKS[kind]}What is this?", media=(Media(kind),))
        (labeled,) = self._render(Conversation((question, Message("assistant", "Nothing at all.", trained=True))))
        return self._attach(tokenize([labeled], self.tokenizer)[0], labeled, "")

    def _attach(self, sequence: Sequence, labeled: LabeledText, source: str) -> Sequence:
        if self.vision is None or self.files is None:
            return sequence
        sequence = attach_media(sequence, labeled, self.vision, self.files, source)
        if sequence.attachment and self.renderer.trains_prompts:
            mask_media(sequence.trained, sequence.attachment.places)
        return sequence

    def _count(self, text: str) -> int:
        readable = text[: MOST_CHARACTERS_A_TOKEN * (self.max_length + 1)].encode(errors="replace").decode()
        return len(self.tokenizer.encode(readable, add_special_tokens=False, verbose=False))

    def _render(self, conversation: Conversation, limit: Truncation | None = None) -> list[LabeledText]:
        labeled_texts = self.renderer.render(conversation, limit)
        try:
            for labeled in labeled_texts:
                labeled.text.encode()
        except UnicodeEncodeError:  # From a tool's description, say. The tokenizer would fail the whole batch.
            raise BadRowError("the row has a lone surrogate, which is half of a character. Remove it.") from None
        return labeled_texts

    def _fit(self, sequences: list[Sequence], source: str) -> tuple[Row, ...] | Dropped:
        if not (sequences := [sequence for sequence in sequences if sequence.trained.any()]):
            return Dropped(source, dropped_rows.NOTHING_TRAINED)
        longest, strategy = max(map(len, sequences)), self.truncation_strategy
        if longest <= self.max_length:
            return (Row(tuple(sequences), source),)
        if strategy == "delete":
            return Dropped(source, dropped_rows.TOO_LONG, longest)
        if strategy == "split":
            cut: list[Any] = split(sequences[0], self.max_length) or [None]
        else:
            cut = [truncate(sequence, self.max_length, strategy) for sequence in sequences]
        if None in cut:
            return Dropped(source, dropped_rows.CUT_IN_MEDIA, longest)
        if not (kept := tuple(sequence for sequence in cut if sequence.trained.any())):
            return Dropped(source, dropped_rows.ANSWER_CUT_OFF, longest)
        return tuple(Row((piece,), source) for piece in kept) if strategy == "split" else (Row(kept, source),)
