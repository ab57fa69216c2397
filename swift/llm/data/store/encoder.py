"""Turns a batch of records into tokenized rows. An `Encoder` can be sent to any process."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BAD_MEDIA, REFUSED_BY_TEMPLATE, BadRowError, counted_as
from swift.llm.data.chat.conversation import Conversation, Json, Message
from swift.llm.data.chat.labels import split, tokenize, truncate
from swift.llm.data.chat.placeholders import attach_media, check_media
from swift.llm.data.chat.renderer import Renderer
from swift.llm.data.chat.spans import LabeledText, TooLongError, Truncation
from swift.llm.data.chat.turns import Span
from swift.llm.data.chat.variables import SelfCognition
from swift.llm.data.media.files import MediaFiles
from swift.llm.data.media.labels import mask_media
from swift.llm.data.media_references import MARKS, Media, MediaKind
from swift.llm.data.readers.sources import Selection
from swift.llm.data.records import Record
from swift.llm.data.rows import Row, Sequence
from swift.llm.data.store import dropped_rows
from swift.llm.data.store.dropped_rows import Dropped
from swift.llm.data.store.examples import ExampleReader, RowFormat
from swift.llm.data.store.row_store import RowStore

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from swift.llm.data.media.processor import MediaProcessor

# No token is longer than this, so a huge text is known to exceed max_length without minutes of tokenizing.
MOST_CHARACTERS_A_TOKEN = 256
_NO_WEIGHTS = "only sft and pt can weigh tokens. With --is_binary_loss_scale true, every weight above 0 counts as 1."


@dataclass(frozen=True)
class Kept:
    rows: tuple[Row, ...]  # There are several where a text was split.
    control_token: str | None = None
    variables: tuple[Json, ...] = ()  # These are the template variables of each answer.
    is_cut: bool = False


@dataclass(frozen=True)
class Encoded:
    outcomes: list[Kept | Dropped] = field(default_factory=list)  # There is one for each record, in order.
    notices: set[str] = field(default_factory=set)
    placeholders: set[str] = field(default_factory=set)
    weights: set[float | None] = field(default_factory=set)  # The trained spans have these.


@dataclass(frozen=True)
class _Rendered:
    labeled_texts: list[LabeledText]
    roles: list[int]
    targets: tuple[float, ...]
    columns: str
    control_token: str | None


@dataclass(frozen=True)
class Encoder:
    tokenizer: PreTrainedTokenizerBase
    renderer: Renderer
    read: ExampleReader
    self_cognition: SelfCognition
    max_length: int
    truncation_strategy: str
    vision: MediaProcessor | None = None
    files: MediaFiles | None = None
    exported: Mapping[str, tuple[RowStore, Json]] = field(default_factory=dict)
    """By the file of their records, the stores that hold rows already, with their template variables."""

    def __call__(self, selections: list[Selection]) -> Encoded:
        encoded = Encoded()
        drafts = [self._draft(selection.record, encoded) for selection in selections]
        labeled_texts = [labeled for draft in drafts if isinstance(draft, _Rendered) for labeled in draft.labeled_texts]
        sequences = iter(tokenize(labeled_texts, self.tokenizer))
        for selection, draft in zip(selections, drafts, strict=True):
            outcome = self._finish(selection.record, draft, sequences) if isinstance(draft, _Rendered) else draft
            encoded.outcomes.append(outcome)
        return encoded

    def is_exported(self, record: Record) -> bool:
        return record.source.rpartition(":")[0] in self.exported

    def _draft(self, record: Record, encoded: Encoded) -> _Rendered | Kept | Dropped:
        if self.is_exported(record):
            return self._from_export(record)
        limit = Truncation(self.max_length, self.truncation_strategy, self._count)
        try:
            example = self.read(record.decode())
            filled = [self.self_cognition.fill(conversation) for conversation in example.conversations]
            with counted_as(BAD_MEDIA):
                for conversation, _ in filled:
                    check_media(conversation, self.vision)
            self._check_message_weights(example.conversations)
            with counted_as(REFUSED_BY_TEMPLATE):
                by_role = [self._render(conversation, limit, self.read.row_format) for conversation, _ in filled]
        except TooLongError:
            return Dropped(record.source, dropped_rows.TOO_LONG)
        except BadRowError as error:
            return Dropped.unreadable(record, error)
        control_token = None
        for conversation, flags in filled:
            encoded.placeholders.update(flags)
            if self.read.system and conversation.is_plain_text:
                encoded.notices.add("--system has no effect on rows without a question.")
            encoded.notices.update(self.renderer.notices(conversation))
            control_token = control_token or self.renderer.template.control_token_in(conversation)
        if not all(by_role):
            return Dropped(record.source, dropped_rows.NOTHING_TRAINED)
        labeled_texts = [labeled for own in by_role for labeled in own]
        encoded.weights.update(span.weight for labeled in labeled_texts for span in labeled.spans)
        longest = max(len(labeled.text) for labeled in labeled_texts)
        if self.truncation_strategy == "delete" and longest > MOST_CHARACTERS_A_TOKEN * self.max_length:
            return Dropped(record.source, dropped_rows.TOO_LONG)
        roles = [role for role, own in enumerate(by_role) for _ in own]
        columns = json.dumps(example.columns, default=str) if example.columns else ""
        return _Rendered(labeled_texts, roles, example.targets, columns, control_token)

    def _finish(self, record: Record, draft: _Rendered, tokenized: Iterator[Sequence]) -> Kept | Dropped:
        """Takes one sequence from `tokenized` for each of the draft's texts."""
        pairs = [(next(tokenized), labeled) for labeled in draft.labeled_texts]
        try:
            with counted_as(BAD_MEDIA):
                sequences = [self._attach(sequence, labeled, record.source) for sequence, labeled in pairs]
        except BadRowError as error:
            return Dropped.unreadable(record, error)
        if not self.read.row_format.takes_weights and any(sequence.weights is not None for sequence in sequences):
            raise UsageError(f"{record.source}: --loss_scale gives this row's tokens weights, and {_NO_WEIGHTS}")
        row = Row(tuple(sequences), record.source, tuple(draft.roles), draft.targets, draft.columns)
        variables = tuple(one for labeled in draft.labeled_texts for one in labeled.variables)
        return self._kept(record, Kept((row,), draft.control_token, variables))

    def _from_export(self, record: Record) -> Kept | Dropped:
        file, _, line = record.source.rpartition(":")
        store, variables = self.exported[file]
        rows = store.rows_of_record(int(line) - 1)
        if self.read.row_format.is_scored:  # Truncation may move the token at which the score is read.
            rows = [replace(row, sequences=tuple(map(_all_trained, row.sequences))) for row in rows]
        return self._kept(record, Kept(tuple(rows), variables=(variables,)))

    def _kept(self, record: Record, whole: Kept) -> Kept | Dropped:
        """Fits the rows to `max_length` and to the task."""
        try:
            fitted = [self._fit(row) for row in whole.rows]
            rows = tuple(row for own in fitted if not isinstance(own, Dropped) for row in own)
            if not rows:
                return next(own for own in fitted if isinstance(own, Dropped))
            if self.read.row_format.is_scored:
                rows = tuple(replace(row, sequences=tuple(map(self._scored_at_the_end, row.sequences))) for row in rows)
            if self.read.row_format.is_prompt:
                rows = tuple(replace(row, sequences=tuple(map(_untrained, row.sequences))) for row in rows)
            if reason := next(filter(None, map(self.read.row_format.check, rows)), None):
                return Dropped(rows[0].source, reason)
        except BadRowError as error:
            return Dropped.unreadable(record, error)
        longest = max(len(sequence) for row in whole.rows for sequence in row.sequences)
        return replace(whole, rows=rows, is_cut=longest > self.max_length)

    def _check_message_weights(self, conversations: tuple[Conversation, ...]) -> None:
        row_format, weigher = self.read.row_format, self.renderer.weigher
        if row_format.takes_weights or row_format.is_prompt or (weigher and weigher.settings.is_binary_loss_scale):
            return
        weights = {weight for one in conversations for message in one.messages for weight in message.part_weights}
        if others := weights - {None, 0, 1}:
            raise BadRowError(f"a message has the weight {others.pop():g}, and {_NO_WEIGHTS}")

    def dummy(self, kind: MediaKind) -> Sequence:
        """A short chat about a dummy image or video."""
        question = Message("user", f"{MARKS[kind]}What is this?", media=(Media(kind),))
        chat = Conversation((question, Message("assistant", "Nothing at all.", trained=True)))
        (labeled,) = replace(self.renderer, weigher=None).render(chat)
        return self._attach(tokenize([labeled], self.tokenizer)[0], labeled, "")

    def _attach(self, sequence: Sequence, labeled: LabeledText, source: str) -> Sequence:
        if self.vision is None or self.files is None:
            return sequence
        sequence = attach_media(sequence, labeled, self.vision, self.files, source)
        if sequence.attachment and self.renderer.trains_prompts:
            mask_media(sequence.trained, sequence.attachment.places)
        return sequence

    def _scored_at_the_end(self, sequence: Sequence) -> Sequence:
        """transformers' classifiers read their score at the last token that is not the padding token."""
        candidates = np.flatnonzero(sequence.trained & (sequence.ids != self.tokenizer.pad_token_id))
        return replace(sequence, trained=np.arange(len(sequence.ids)) == candidates.max(initial=1))

    def _count(self, text: str) -> int:
        readable = text[: MOST_CHARACTERS_A_TOKEN * (self.max_length + 1)].encode(errors="replace").decode()
        return len(self.tokenizer.encode(readable, add_special_tokens=False, verbose=False))

    def _render(self, conversation: Conversation, limit: Truncation, row_format: RowFormat) -> list[LabeledText]:
        if row_format.is_prompt:  # It counts as trained until it has been truncated.
            prompt = self.renderer.prompt(conversation)
            labeled_texts = [replace(prompt, spans=(Span(0, len(prompt.text)),))]
        elif row_format.is_scored:
            labeled_texts = [self.renderer.whole(conversation)]
        else:
            labeled_texts = self.renderer.render(conversation, limit)
        try:
            for labeled in labeled_texts:
                labeled.text.encode()
        except UnicodeEncodeError:  # The tokenizer would fail the whole batch.
            raise BadRowError("the row has a lone surrogate, which is half of a character. Remove it.") from None
        return labeled_texts

    def _fit(self, whole: Row) -> tuple[Row, ...] | Dropped:
        if (row := _without_untrained(whole)) is None:
            return Dropped(whole.source, dropped_rows.NOTHING_TRAINED)
        longest, strategy = max(map(len, row.sequences)), self.truncation_strategy
        if longest <= self.max_length:
            return (row,)
        if strategy == "delete":
            return Dropped(row.source, dropped_rows.TOO_LONG, longest)
        if strategy == "split":
            if len({*row.roles}) > 1:
                raise BadRowError("--truncation_strategy split cannot cut a row of several texts. Use left or right.")
            pieces: list[Any] = split(row.sequences[0], self.max_length) or [None]
            cuts: list[Any] = [(piece,) for piece in pieces]
        else:
            cuts = [tuple(truncate(sequence, self.max_length, strategy) for sequence in row.sequences)]
        if any(None in cut for cut in cuts):
            return Dropped(row.source, dropped_rows.CUT_IN_MEDIA, longest)
        rows = (_without_untrained(replace(row, sequences=cut, roles=row.roles[: len(cut)])) for cut in cuts)
        return tuple(filter(None, rows)) or Dropped(row.source, dropped_rows.ANSWER_CUT_OFF, longest)


def _all_trained(sequence: Sequence) -> Sequence:
    return replace(sequence, trained=np.arange(len(sequence.ids)) > 0)


def _untrained(sequence: Sequence) -> Sequence:
    return replace(sequence, trained=np.zeros_like(sequence.trained))


def _without_untrained(row: Row) -> Row | None:
    """Drops the sequences that have no trained token. Returns None if that leaves a role with none."""
    kept = [sequence.trained.any() for sequence in row.sequences]
    trimmed = replace(row, sequences=tuple(compress(row.sequences, kept)), roles=tuple(compress(row.roles, kept)))
    return trimmed if {*trimmed.roles} == {*row.roles} else None
