"""Renders a conversation and finds its trained spans. Each answer keeps the context it will have at inference."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from swift.llm.data.chat.conversation import Conversation, Json, Message
from swift.llm.data.chat.probes import shared_length
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.chat.turns import Span, Turn, check_answer, check_prompt, render_turn, trained_parts
from swift.llm.data.media_references import Media

_SHORT_HISTORY = 16  # Up to this many messages, rendering all of them again for each answer is cheap.
_MIN_GROWTH, _MAX_GROWTH = 1.1, 1.5  # Tokens are counted again only when the text has grown by such a factor.


@dataclass(frozen=True)
class LabeledText:
    """Holds the text of one sequence, and its trained spans."""

    text: str
    spans: tuple[Span, ...]
    media: tuple[Media, ...] = ()
    cut: int | None = None  # The text is tokenized in two parts, cut here, if a token would span the last prompt's end.
    variables: tuple[Json, ...] = ()  # These are the template variables of each of its answers.


@dataclass(frozen=True)
class Truncation:
    """Describes what happens past --max_length, so that text which is sure to be lost is not rendered."""

    tokens: int
    strategy: str
    count: Callable[[str], int]


class TooLongError(Exception):
    """The row is to be dropped, and has not been rendered to its end."""


@dataclass
class _Draft:
    """Collects the answers that share one sequence."""

    turn: Turn
    index: int
    is_stitched: bool
    cut: int | None = None
    spans: list[Span] = field(default_factory=list)
    variables: list[Json] = field(default_factory=list)


class _StitchError(Exception):
    """The template writes a turn in a way that depends on turns long before it."""


def label_conversation(
    conversation: Conversation, template: ChatTemplate, trains_prompts: bool = False, limit: Truncation | None = None
) -> list[LabeledText]:
    """Answers share a sequence until the template rewrites the history, as Qwen3's does to drop reasoning."""
    try:
        return _Labeler(conversation, template, trains_prompts, limit).render(stitches=True)
    except _StitchError:
        return _Labeler(conversation, template, trains_prompts, limit).render(stitches=False)


class _Labeler:
    """Goes through a conversation's answers in order.

    Rendering the whole history for each answer takes quadratic time. So in a long conversation an answer is rendered
    behind the previous one alone, and stitched to the text so far. One whole rendering then checks each sequence.
    """

    def __init__(self, chat: Conversation, template: ChatTemplate, trains_prompts: bool, limit: Truncation | None):
        self._conversation, self._template, self._trains_prompts = chat, template, trains_prompts
        self._limit, messages = limit, chat.messages
        self._head = next((index for index, message in enumerate(messages) if message.role != "system"), 0)
        self._first = self._head  # Messages between the head and this one lie before a cut on the left.
        self._questions = [self._head]  # This holds the last user message before each message.
        for index, message in enumerate(messages):
            self._questions.append(index if message.role == "user" else self._questions[-1])
        self._next_count = limit.tokens if limit else 0
        self._has_media = any(message.media for message in messages)

    def render(self, stitches: bool) -> list[LabeledText]:
        messages, labeled_texts = self._conversation.messages, list[LabeledText]()
        answers = [index for index, message in enumerate(messages) if self._is_answer(message)]
        draft: _Draft | None = None
        for index in answers:
            stitched = self._stitched(draft, index) if draft and stitches and index > _SHORT_HISTORY else None
            turn, parts = stitched or self._checked(*self._whole(index), draft.index - index if draft else None)
            start = len(turn.prompt)
            if self._trains_prompts:
                start = _new_from(turn.prompt, draft.turn.text, messages[draft.index], self._template) if draft else 0
            if draft and draft.cut is None and (stitched or turn.prompt.startswith(draft.turn.text)):
                draft = replace(draft, turn=turn, index=index, is_stitched=bool(stitched))
            else:
                labeled_texts += [self._finish(draft)] if draft else []
                if self._skips_oldest_rounds(turn, index):
                    turn, stitched = render_turn(*self._whole(index), self._template), None
                draft = _Draft(turn, index, bool(stitched))
            draft.spans += [Span(start, len(turn.prompt))] if self._trains_prompts else []
            draft.spans += [part.moved(len(turn.prompt)) for part in parts]
            draft.variables.append(turn.variables)
            draft.cut = len(turn.prompt) if self._template.merges_across(turn.prompt, turn.answer) else None
            if index != answers[-1] and self._rest_is_truncated(turn, index):
                break
        return [*labeled_texts, self._finish(draft)] if draft else labeled_texts

    def _is_answer(self, message: Message) -> bool:
        return message.trained or (self._trains_prompts and message.role == "assistant")

    def _whole(self, index: int) -> tuple[Conversation, int]:
        return self._with(self._conversation.messages[self._first : index + 1])

    def _with(self, messages: tuple[Message, ...]) -> tuple[Conversation, int]:
        """Returns the system prompt followed by these messages, and the index of the last one."""
        messages = (*self._conversation.messages[: self._head], *messages)
        return replace(self._conversation, messages=messages), len(messages) - 1

    def _checked(self, part: Conversation, last: int, previous: int | None) -> tuple[Turn, list[Span]]:
        """Returns a turn and its trained spans. `previous` is the offset from this answer to the one before it."""
        turn = render_turn(part, last, self._template)
        history = Conversation(part.messages[:last], part.tools, turn.variables)
        check_prompt(history, turn.prompt, self._template, start=0 if previous is None else max(0, last + previous))
        check_answer(part.messages[last], turn.answer, self._template)
        return turn, trained_parts(part, last, turn.answer, self._template)

    def _stitched(self, draft: _Draft, index: int) -> tuple[Turn, list[Span]] | None:
        """Appends an answer to the draft's text. Returns None if the template rewrites the previous answer."""
        messages, question = self._conversation.messages, self._questions[draft.index]
        opening = messages[question : question + 1] if question < draft.index else ()
        part, last = self._with((*opening, *messages[draft.index : index + 1]))
        before = render_turn(part, last - (index - draft.index), self._template)
        if before.answer != draft.turn.answer:
            return None
        turn, parts = self._checked(part, last, draft.index - index)
        if not turn.prompt.startswith(before.text):
            return None
        return replace(turn, prompt=draft.turn.text + turn.prompt[len(before.text) :]), parts

    def _finish(self, draft: _Draft) -> LabeledText:
        if draft.is_stitched and render_turn(*self._whole(draft.index), self._template) != draft.turn:
            raise _StitchError
        media = tuple(item for message in self._conversation.messages[: draft.index] for item in message.media)
        return LabeledText(draft.turn.text, tuple(draft.spans), media, draft.cut, tuple(draft.variables))

    def _rest_is_truncated(self, turn: Turn, index: int) -> bool:
        """Tells whether right truncation removes all later answers. Raises if the row is to be dropped."""
        limit = self._limit
        if limit is None or limit.strategy == "left" or len(turn.prompt) < self._next_count:
            return False
        # Within a round the history may shrink again, when the template drops that round's reasoning.
        if limit.strategy == "right" and self._questions[index] != index - 1:
            return False
        if (tokens := limit.count(turn.prompt)) <= limit.tokens:
            growth = min(_MAX_GROWTH, max(_MIN_GROWTH, limit.tokens / max(1, tokens)))
            self._next_count = int(len(turn.prompt) * growth)
            return False
        if limit.strategy == "delete":
            raise TooLongError
        return True

    def _skips_oldest_rounds(self, turn: Turn, index: int) -> bool:
        """Stops rendering the oldest rounds once left truncation is sure to remove them."""
        limit, messages, length = self._limit, self._conversation.messages, len(turn.prompt)
        if limit is None or limit.strategy != "left" or self._trains_prompts or self._has_media:
            return False
        if index - self._first < _SHORT_HISTORY or length < self._next_count:
            return False
        # Both prompts begin a round, so no reasoning that the template will drop is counted.
        first, question = self._questions[self._first + (index - self._first) // 4], self._questions[index]
        kept, opening = (
            limit.count(self._template.render(self._with(messages[first : last + 1])[0], prompt=True))
            for last in (question, first)
        )
        if kept - opening <= limit.tokens:
            self._next_count = int(_MIN_GROWTH * length)
            return False
        self._first = first
        return True


def _new_from(prompt: str, before: str, last_answer: Message, template: ChatTemplate) -> int:
    """Finds where a prompt goes beyond the text so far, even if the template has rewritten that text."""
    if prompt.startswith(before):
        return len(before)
    shared = shared_length(before, prompt)
    ending = last_answer.content.rpartition("</think>")[2].strip() + before[len(template.stops.without(before)) :]
    found = prompt.find(ending, max(0, shared - len(ending)))
    return shared if found < 0 else found + len(ending)
