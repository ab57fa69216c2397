"""What the data layer asks of a task: which conversations and numbers a row of a file stands for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from swift.llm.data.chat.conversation import Conversation, Json, ParseOptions, named_columns, parse_conversation
from swift.llm.data.rows import Row

Parse = Callable[[Json], Conversation]  # It reads a row of any known layout, or raises `BadRowError`.


@dataclass(frozen=True)
class Example:
    """A row before it is tokenized. Each conversation's position is the role of its sequences."""

    conversations: tuple[Conversation, ...]
    targets: tuple[float, ...] = ()


class RowFormat(Protocol):
    role_names: tuple[str, ...] = ()
    target_names: tuple[str, ...] = ()
    """Previews show the roles and the targets by these names."""
    is_scored: bool = False
    """Each conversation is rendered whole, and its one trained token is where a classifier reads its score."""

    @property
    def cache_key(self) -> str:
        """All that `encode` depends on, besides its code."""
        return repr(self)

    def encode(self, row: Json, parse: Parse) -> Example:
        """Raises `BadRowError` for a row that cannot be used, which is then reported by its file and line."""
        return Example((parse(row),))

    def check(self, row: Row) -> str | None:
        """May give a reason from `dropped_rows` to drop the row, once it has been tokenized and truncated."""
        return None


@dataclass(frozen=True)
class ExampleReader:
    row_format: RowFormat
    parsing: ParseOptions
    system: str | None

    def __call__(self, row: object) -> Example:
        renamed = replace(self.parsing, columns={})
        return self.row_format.encode(
            named_columns(row, self.parsing.columns), lambda one: parse_conversation(one, self.system, renamed)
        )
