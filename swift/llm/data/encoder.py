"""Records -> rows, a batch at a time: the unit of work that can run in any process."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from swift.llm.data.conversation import Conversation, Message, parse_conversation
from swift.llm.data.faults import BadRowError, located
from swift.llm.data.labels import tokenize, truncate
from swift.llm.data.media import MARKS, TAG, Kind, Media
from swift.llm.data.rows import Attachment, Row, Sequence
from swift.llm.data.sources import Pick
from swift.llm.data.spans import Passage, find_passages
from swift.llm.data.template import ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from swift.llm.data.media_files import MediaFiles
    from swift.llm.data.vision import Vision

TOO_LONG = "longer than max_length"
ANSWER_CUT_OFF = "no trained token left after truncation"
CUT_IN_MEDIA = "max_length would cut an image or a video"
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
    vision: Vision | None = None
    files: MediaFiles | None = None

    def __call__(self, picks: list[Pick]) -> Encoded:
        records = [pick.record for pick in picks]
        rendered: list[list[Passage]] = []
        notices: set[str] = set()
        for record in records:
            with located(record.source):
                conversation = parse_conversation(record.decode(), self.system)
                self._check_media(conversation)
                rendered.append(self._render(conversation))
            notices.update(self._notices(conversation))
        sequences = iter(tokenize([passage for passages in rendered for passage in passages], self.tokenizer))
        outcomes = []
        for record, passages in zip(records, rendered, strict=True):
            with located(record.source):
                own = [self._attach(next(sequences), passage, record.source) for passage in passages]
            outcomes.append(self._fit(own, record.source))
        return Encoded(outcomes, notices)

    def blank(self, kind: Kind) -> Sequence:
        """A short chat about a blank image or video."""
        question = Message("user", f"{MARKS[kind]}What is this?", media=(Media(kind),))
        (passage,) = self._render(Conversation((question, Message("assistant", "Nothing at all.", trained=True))))
        return self._attach(tokenize([passage], self.tokenizer)[0], passage, "")

    def _check_media(self, conversation: Conversation) -> None:
        taken = self.vision.placeholders if self.vision else {}
        for message in conversation.messages:
            if refused := [item.kind for item in message.media if item.kind not in taken]:
                raise BadRowError(f"the row has a{'n' * (refused[0] == 'image')} {refused[0]}, and --model takes none.")
            if message.role != "assistant" and (tag := TAG.search(message.content)) and tag[1] in taken:
                raise BadRowError(
                    f'the messages have a {tag[0]} tag, and the row has no "{tag[1]}s". Add or remove one.'
                )

    def _attach(self, sequence: Sequence, passage: Passage, source: str) -> Sequence:
        if self.vision is None or self.files is None:
            return sequence
        places: list[int] = []
        for kind, token in self.vision.placeholders.items():
            found = np.flatnonzero(sequence.ids == self.tokenizer.convert_tokens_to_ids(token)).tolist()
            if len(found) != (count := sum(item.kind == kind for item in passage.media)):
                raise BadRowError(
                    f"the chat has the model's token {token} {len(found)} times, for {count} of the row's {kind}s. "
                    f"Remove that token from the text, and put each <{kind}> in a user message."
                )
            places += found
        if not places:
            return sequence
        media = tuple(self.files.localize(item, source.rpartition(":")[0]) for item in passage.media)
        extra_tokens = self.vision.extra_tokens(media)
        return replace(sequence, attachment=Attachment(passage.text, media, tuple(sorted(places)), extra_tokens))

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
        cut = [truncate(sequence, self.max_length, self.truncation_strategy) for sequence in sequences]
        if None in cut:
            return Dropped(source, CUT_IN_MEDIA, longest)
        kept = tuple(sequence for sequence in cut if sequence and sequence.trained.any())
        return Row(kept, source) if kept else Dropped(source, ANSWER_CUT_OFF, longest)

    def _notices(self, conversation: Conversation) -> list[str]:
        notices = []
        if self.template.system_place == "first" and conversation.messages[0].role == "system":
            notices.append("The chat template has no system role: system prompts open the first user message.")
        if not self.template.reasoning_key and any(message.reasoning for message in conversation.messages):
            notices.append("The chat template has no place for reasoning: it opens the answer, in <think> tags.")
        return notices
