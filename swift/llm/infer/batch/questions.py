"""Turns rows into questions, and answers into result lines, without importing torch or transformers."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Self

from swift.config.errors import UsageError
from swift.llm.data import columns
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat import layouts
from swift.llm.data.chat.conversation import Conversation, Json, Message, ParseOptions, parse_conversation
from swift.llm.data.readers.sources import DataSource, draw
from swift.llm.data.records import Record
from swift.llm.data.settings import ReaderSettings
from swift.llm.data.values import is_missing
from swift.llm.infer.constraints.options import FIELDS
from swift.llm.infer.messages import Answer, as_openai_logprobs
from swift.llm.infer.parsing.calls import USUAL, find_calls
from swift.llm.infer.parsing.reply import Reply

_RESULT_FIELDS = ("response", "labels", "logprobs", "messages", "error")
_ROWS_CHECKED_FIRST = 1000


@dataclass(frozen=True)
class Asked:
    """A row, as far as the result file needs it."""

    source: str
    kept: dict[str, Any]  # This is the part of the result line that does not depend on the answer.
    fault: str = ""

    def is_answered_by(self, line: Any) -> bool:
        if not isinstance(line, dict) or not isinstance(line.get("messages"), list):
            return False
        theirs = {name: line.get(name) for name in self.kept}
        theirs["messages"] = line["messages"][: len(self.kept["messages"])]
        return json.dumps(theirs) == json.dumps(self.kept)  # They are compared as text, since NaN equals nothing.


@dataclass(frozen=True)
class Question(Asked):
    conversation: Conversation | None = None
    constraints: dict[str, Any] = field(default_factory=dict)  # These are the row's columns such as response_format.

    @classmethod
    def of(cls, record: Record, parsing: ParseOptions, system: str | None) -> Self:
        row: Any = {}
        try:
            row = record.decode()
            conversation = parse_conversation(row, system, parsing)
            renamed = columns.rename(row, parsing.columns)
            items, asked, label = layouts.messages_of(renamed, needs_answer=False), conversation.messages, None
            if asked[-1].role == "assistant":
                label, asked, items = _as_label(asked[-1]), asked[:-1], _before_the_answer(items)
            if all(message.role == "system" for message in asked):
                raise BadRowError("the row has no question.")
        except BadRowError as error:
            kept = other_columns(row, None) | {"labels": None, "messages": messages_as_given(row)}
            return cls(record.source, kept, fault=str(error))
        if (own := layouts.first_of(renamed, columns.SYSTEM)) and items[0]["role"] != "system":
            items.insert(0, {"role": "system", "content": renamed[own]})
        kept = other_columns(row, label) | {"labels": label, "messages": items}
        constraints = {name: renamed[name] for name in FIELDS if not is_missing(renamed.get(name))}
        return cls(record.source, kept, conversation=replace(conversation, messages=asked), constraints=constraints)

    def line(self, outcome: Answer | str, logprobs: bool = False, reply: Reply | None = None) -> dict[str, Any]:
        """Builds the result line. `outcome` is the answer or an error message, and `reply` is the parsed answer."""
        if isinstance(outcome, str):
            return {"response": None, **self.kept, "logprobs": None, "error": f"{self.source}: {outcome}"}
        reply = Reply(outcome.text) if reply is None else reply
        message = reply.as_openai()
        parts = {name: value for name, value in message.items() if name not in ("role", "content")}
        # Calls that the answer has in a usual form stay in its text. Others get the labels' form, to be compared.
        if reply.calls and not reply.reasoning and _has_usual_calls(outcome.text, reply):
            response, message = outcome.text, {"role": "assistant", "content": outcome.text}
        else:
            response = _with_calls(reply.content, [call._asdict() for call in reply.calls])
        scored = as_openai_logprobs(outcome.tokens) if logprobs else None
        messages = [*self.kept["messages"], message]
        return {"response": response, **parts, **self.kept, "logprobs": scored, "messages": messages}


Read = Callable[[Record, ParseOptions, str | None], Asked]  # The last is the system prompt.


@dataclass(frozen=True, kw_only=True)
class QuestionSettings(ReaderSettings):
    val_dataset: tuple[str, ...]
    val_dataset_sample: int | None
    data_seed: int
    strict: bool


class Questions:
    def __init__(self, settings: QuestionSettings, read: Read = Question.of) -> None:
        self.sources = [DataSource.parse(spec, settings) for spec in settings.val_dataset]
        self._seed = settings.data_seed
        self.parsing = ParseOptions(settings.columns or {}, needs_answer=False)
        first = [read(record, self.parsing, None) for record in islice(self._all(), _ROWS_CHECKED_FIRST)]
        if not first:
            raise UsageError(f"{', '.join(settings.val_dataset)}: there are no rows in it.")
        bad = [question for question in first if question.fault]
        if bad and (settings.strict or len(bad) == len(first)):
            raise UsageError(f"{bad[0].source}: {bad[0].fault}")
        self._size = sum(1 for _ in self._all())
        self.count = min(self._size, settings.val_dataset_sample or self._size)

    def records(self) -> Iterator[Record]:
        if self.count == self._size:
            return self._all()
        taken, _ = draw(self._size, self.count, 0.0, self._seed)
        return (record for record, copies in zip(self._all(), taken, strict=False) if copies)

    def _all(self) -> Iterator[Record]:
        selections = chain.from_iterable(source.selections(0.0, self._seed) for source in self.sources)
        return (selection.record for selection in selections for _ in range(selection.copies))


def other_columns(row: object, label: str | None, *taken: str) -> dict[str, Any]:
    """A column that is named like a result field gets the prefix `input_`, unless its value has become the label."""
    items = row.items() if isinstance(row, dict) else ()
    kept = ((name, value) for name, value in items if name != "messages" and (name, value) != ("response", label))
    return {f"input_{name}" if name in (*_RESULT_FIELDS, *taken) else name: value for name, value in kept}


def _before_the_answer(items: list[Json]) -> list[Json]:
    """In ms-swift's form an answer's tool calls are messages of their own."""
    while items and items[-1]["role"] == "tool_call":
        items = items[:-1]
    return items[:-1] if items and items[-1]["role"] == "assistant" else items


def messages_as_given(row: object) -> list[Any]:
    messages = row.get("messages") if isinstance(row, dict) else None
    return messages if isinstance(messages, list) else []


def _as_label(answer: Message) -> str:
    return _with_calls(answer.content, [call["function"] for call in answer.tool_calls])


def _with_calls(text: str, functions: list[Json]) -> str:
    calls = (f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>" for function in functions)
    return "\n".join(filter(None, [text, *calls]))


def _has_usual_calls(text: str, reply: Reply) -> bool:
    offered = dict.fromkeys(call.name for call in reply.calls)
    found = (find_calls(text, syntax, offered, is_start=True) for syntax in USUAL)
    return any(one and len(one[1]) == len(reply.calls) for one in found)
