"""What the data layer asks of a task: which conversations and numbers a row of a file stands for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from swift.config.pooling.spec import PoolingSpec
from swift.llm.data.chat.conversation import Conversation, Json, ParseOptions, named_columns, parse_conversation
from swift.llm.data.columns import RESPONSE, plain
from swift.llm.data.rows import Row

Parse = Callable[[Json], Conversation]  # It reads a row of any known layout, or raises `BadRowError`.


@dataclass(frozen=True)
class Example:
    """A row before it is tokenized. Each conversation's position is the role of its sequences."""

    conversations: tuple[Conversation, ...]
    targets: tuple[float, ...] = ()
    columns: Json = field(default_factory=dict)
    roles: tuple[int, ...] = ()  # Only a pooling model's rows state these, since they may have several of a role.


class RowFormat(Protocol):
    role_names: tuple[str, ...] = ()
    target_names: tuple[str, ...] = ()
    """Previews show the roles and the targets by these names."""
    is_scored: bool = False
    """Each conversation is rendered whole, and its one trained token is where a classifier reads its score."""
    is_prompt: bool = False
    """Each conversation is rendered up to the answer that is to be sampled, and none of it is trained."""
    takes_weights: bool = False
    """Tokens may have weights other than 0 and 1. Only the `CrossEntropy` of a task has them applied."""

    @property
    def template_mode(self) -> str:
        """Formats that give the same value here can train on each other's exported rows."""
        return self.cache_key

    @property
    def pooling(self) -> PoolingSpec | None:
        """With this, each conversation becomes one sequence with one trained token, which stands for its output."""
        return None

    @property
    def role_prompts(self) -> tuple[str, ...]:
        """An embedding model's prompt for each role."""
        return ()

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
        named = named_columns(row, self.parsing.columns, pooled=bool(self.row_format.pooling))
        if self.row_format.is_prompt:  # A column that is renamed to `solution` displaces neither the chat nor others.
            renames = {old: new for old, new in self.parsing.columns.items() if plain(new) not in RESPONSE}
            named = {**named_columns(row, renames), **named}
        return self.row_format.encode(named, lambda one: parse_conversation(one, self.system, renamed))
