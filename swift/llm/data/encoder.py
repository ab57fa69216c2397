"""Records -> rows, a batch at a time: the unit of work that can run in any process."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from swift.llm.data.conversation import Conversation, parse_conversation
from swift.llm.data.faults import BadRowError, located
from swift.llm.data.labels import tokenize, truncate
from swift.llm.data.rows import Row, Sequence
from swift.llm.data.sources import Pick
from swift.llm.data.spans import Passage, find_passages
from swift.llm.data.template import ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TOO_LONG = "longer than max_length"
ANSWER_CUT_OFF = "no trained token left after truncation"
NOTHING_TRAINED = "no answer to train on"


@dataclass(frozen=True)
class Dropped:
    """A well-formed row that is left out."""

    source: str
    reason: str
    tokens: int = 0


@dataclass(frozen=True)
class Encoded:
    outcomes: list[Row | Dropped]
    """One for each record, in order."""
    notices: set[str]


@dataclass(frozen=True)
class Encoder:
    tokenizer: PreTrainedTokenizerBase
    template: ChatTemplate
    system: str | None
    max_length: int
    truncation_strategy: str

    def __call__(self, picks: list[Pick]) -> Encoded:
        records = [pick.record for pick in picks]
        rendered: list[list[Passage]] = []
        notices: set[str] = set()
        for record in records:
            with located(record.source):
                conversation = parse_conversation(record.decode(), self.system)
                rendered.append(self._render(conversation))
            notices.update(self._notices(conversation))
        sequences = iter(tokenize([passage for passages in rendered for passage in passages], self.tokenizer))
        outcomes = [
            self._fit(list(islice(sequences, len(passages))), record.source)
            for record, passages in zip(records, rendered, strict=True)
        ]
        return Encoded(outcomes, notices)

    def _render(self, conversation: Conversation) -> list[Passage]:
        passages = find_passages(conversation, self.template)
        try:
            for passage in passages:
                passage.text.encode()
        except UnicodeEncodeError:  # From a tool's description, say. The tokenizer would fail the whole batch.
            raise BadRowError("the row has a lone surrogate, which is half of a character. Remove it.") from None
        return passages

    def _fit(self, sequences: list[Sequence], source: str) -> Row | Dropped:
        if not any(sequence.trained.any() for sequence in sequences):
            return Dropped(source, NOTHING_TRAINED)
        longest = max(map(len, sequences))
        if longest <= self.max_length:
            return Row(tuple(sequences), source)
        if self.truncation_strategy == "delete":
            return Dropped(source, TOO_LONG, longest)
        cut = (truncate(sequence, self.max_length, self.truncation_strategy) for sequence in sequences)
        kept = tuple(sequence for sequence in cut if sequence.trained.any())
        return Row(kept, source) if kept else Dropped(source, ANSWER_CUT_OFF, longest)

    def _notices(self, conversation: Conversation) -> list[str]:
        notices = []
        if self.template.system_place == "first" and conversation.messages[0].role == "system":
            notices.append("The chat template has no system role: system prompts open the first user message.")
        if not self.template.reasoning_key and any(message.reasoning for message in conversation.messages):
            notices.append("The chat template has no place for reasoning: it opens the answer, in <think> tags.")
        return notices
