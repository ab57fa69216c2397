"""Turns a batch of records into the rows of a pooling model. It can be sent to any process."""

from collections.abc import Mapping
from dataclasses import dataclass

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import Conversation, Json, Message
from swift.llm.data.chat.pooled_inputs import PooledInputs, TextTooLongError
from swift.llm.data.media_references import MARKS, Media, MediaKind
from swift.llm.data.readers.sources import Selection
from swift.llm.data.records import Record
from swift.llm.data.rows import Row, Sequence
from swift.llm.data.store.dropped_rows import TOO_LONG, Dropped
from swift.llm.data.store.encoder import Encoded, Kept
from swift.llm.data.store.examples import ExampleReader
from swift.llm.data.store.row_store import RowStore


@dataclass(frozen=True)
class PooledEncoder:
    read: ExampleReader
    inputs: PooledInputs
    exported: Mapping[str, tuple[RowStore, Json]]

    @property
    def max_length(self) -> int:
        return self.inputs.max_length

    def __call__(self, selections: list[Selection]) -> Encoded:
        return Encoded([self._outcome(selection.record) for selection in selections])

    def dummy(self, kind: MediaKind) -> Sequence:
        messages = [Message("user", f"{MARKS[kind]}What is this?", media=(Media(kind),))]
        answer = [Message("assistant", "Nothing at all.")] if self.inputs.spec.ranks else []
        return self.inputs.sequence(Conversation((*messages, *answer)))

    def _outcome(self, record: Record) -> Kept | Dropped:
        try:
            rows = self._exported(record) or (self._row(record),)
        except TextTooLongError as error:
            return Dropped(record.source, TOO_LONG, error.tokens)
        except BadRowError as error:
            return Dropped.unreadable(record, error)
        return Kept(rows, is_cut=max(map(len, rows[0].sequences)) == self.max_length)

    def _exported(self, record: Record) -> tuple[Row, ...]:
        """A stored row that is too long for this job is tokenized again, since only a text can be cut."""
        file, _, line = record.source.rpartition(":")
        if file not in self.exported:
            return ()
        rows = tuple(self.exported[file][0].rows_of_record(int(line) - 1))
        return rows if max(map(len, rows[0].sequences)) <= self.max_length else (self._row(record),) * len(rows)

    def _row(self, record: Record) -> Row:
        example, prompts = self.read(record.decode()), self.read.row_format.role_prompts
        roles = example.roles or (0,)
        sequences = (
            self.inputs.sequence(conversation, prompts[role] if prompts else "", record.source)
            for conversation, role in zip(example.conversations, roles, strict=True)
        )
        return Row(tuple(sequences), record.source, roles, example.targets)
