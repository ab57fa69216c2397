"""Learns how a chat template writes an answer's parts, by rendering probes as training does."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import Conversation, Message
from swift.llm.data.chat.probes import ANSWER, QUESTION, REASONING, RESULT
from swift.llm.data.chat.template import THINK_CLOSE, THINK_OPEN, ChatTemplate
from swift.llm.data.chat.turns import Turn, render_turn
from swift.llm.infer.parsing.calls import ANY, Call, Continuations, JsonObjects, KeysAndValues, NamedJson, Syntax
from swift.llm.infer.parsing.values import read_json_value

_TEXT = ANSWER.content
_NAME, _SECOND_NAME, _KEY, _SECOND_KEY = "probe_first", "probe_second", "probe_key", "probe_other"
_STRING, _NUMBER, _SECOND_NUMBER = "ProbeValue", 7001, 7002
_IDS = ("probeId01", "probeId02")  # Mistral's template wants nine letters and digits.
_LAST_MARKER = re.compile(r"(<[^<>]+>|\[[A-Z_]+\])[^<>\[\]]*$")


@dataclass(frozen=True)
class Markup:
    """Markers have no white space around them, and one that the template lacks is empty."""

    reasoning_open: str = THINK_OPEN
    reasoning_close: str = THINK_CLOSE
    text_open: str = ""
    text_close: str = ""
    calls: Syntax | None = None
    header: str = ""  # The model writes this before its answer to a tool's result, if the prompt opens no turn.
    text_follows_calls: bool = False

    @property
    def has_think_tags(self) -> bool:
        return self.reasoning_close == THINK_CLOSE

    def is_cut_marker(self, text: str, marker: str) -> bool:
        """Says whether the text is a marker that the token limit has cut. <think> tags count as text, and stay."""
        return not self.has_think_tags and ">" in text and marker.startswith(text)

    @classmethod
    def learn(cls, template: ChatTemplate) -> Self:
        probes, markup = _Probes(template), cls()
        before, _, after = probes.answer(_TEXT).partition(_TEXT)
        if (turn := probes.turn(_TEXT, REASONING)) and THINK_CLOSE not in turn.answer:
            opening, found, rest = turn.answer.partition(REASONING)
            in_prompt = (marker := _LAST_MARKER.search(turn.prompt)) and marker[0]
            closing = rest.partition(_TEXT)[0].strip()
            closing = closing.removesuffix(before.strip()).strip() or closing
            if found and closing and (opening := opening.strip() or (in_prompt or "").strip()):
                markup = cls(opening, closing)
        # An answer without reasoning may open with an empty block of it.
        text_open = before.rpartition(markup.reasoning_close)[2].strip()
        markup = replace(markup, text_open=text_open, text_close=after.strip())
        if not template.prints_calls:
            return markup
        both = probes.answer(_TEXT, (Call(_NAME, {}),))
        markup = replace(markup, text_follows_calls=0 <= both.find(_NAME) < both.find(_TEXT))
        if turn := probes.turn(_TEXT, after_result=True):
            header = turn.answer.partition(_TEXT)[0].strip().removesuffix(before.strip())
            markup = replace(markup, header="" if markup.reasoning_close in header else header.strip())
        with suppress(ValueError, LookupError):  # Calls in a form that cannot be learned stay text.
            markup = replace(markup, calls=_learn_calls(probes, markup))
        return markup


class _Probes:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._stops = template, template.stops.tokens

    def turn(
        self, text: str, reasoning: str = "", calls: tuple[Call, ...] = (), after_result: bool = False
    ) -> Turn | None:
        """Renders an answer without its stop token. Returns None if the template refuses it."""
        messages = [QUESTION]
        if after_result:
            messages.append(Message("assistant", "", tool_calls=_written((Call(_NAME, {}),))))
            messages.append(replace(RESULT, extras={"name": _NAME, "tool_call_id": _IDS[0]}))
        messages.append(Message("assistant", text, True, reasoning, _written(calls)))
        tools = tuple(map(_tool, (_NAME, _SECOND_NAME))) if calls or after_result else ()
        try:
            turn = render_turn(Conversation(tuple(messages), tools), len(messages) - 1, self._template)
        except BadRowError:
            return None
        stops = (*self._stops, self._template.stops.end_of_text)
        stop = next(filter(turn.answer.endswith, stops), "")
        return replace(turn, answer=turn.answer.removesuffix(stop))

    def answer(self, text: str = "", calls: tuple[Call, ...] = ()) -> str:
        return turn.answer if (turn := self.turn(text, calls=calls)) else ""


def _learn_calls(probes: _Probes, markup: Markup) -> Syntax:
    def written(*calls: Call) -> str:
        text = probes.answer(calls=calls)
        if markup.reasoning_close in text.partition(_NAME)[0]:  # An empty block of reasoning comes first.
            text = text.partition(markup.reasoning_close)[2]
        for one_id in _IDS:
            text = text.replace(one_id, ANY)
        return text

    numbers = {_KEY: _NUMBER, _SECOND_KEY: _SECOND_NUMBER}
    one, two = written(Call(_NAME, numbers)), written(Call(_NAME, numbers), Call(_SECOND_NAME, numbers))
    if enclosing := _json_around(one, _NAME):
        start, value, end = enclosing
        call = value[0] if isinstance(value, list) else value
        if not _holds(call):
            raise ValueError("the call is nested in a way that is not known")
        name_key, arguments_key = (next(key for key in call if call[key] == wanted) for wanted in (_NAME, numbers))
        first, second = _json_around(two, _NAME), _json_around(two, _SECOND_NAME)
        link = two[first[2] : second[0]] if first and second and first[2] <= second[0] else None
        return JsonObjects(one[:start], link, one[end:], name_key, arguments_key, in_list=isinstance(value, list))

    opening, _, rest = one.rpartition(_NAME)
    opening = opening.replace(_NAME, ANY)
    if (enclosing := _json_around(rest, _KEY)) and enclosing[1] == numbers:
        start, _, end = enclosing
        return NamedJson(opening, _link(two, rest[start:end]), rest[end:], rest[:start])

    before_key, before_value, between, _, call_end = _around(rest, _KEY, str(_NUMBER), _SECOND_KEY, str(_SECOND_NUMBER))
    _, before_string, after = _around(written(Call(_NAME, {_KEY: _STRING})), _KEY, _STRING)
    bare, bare_two = written(Call(_NAME, {})), written(Call(_NAME, {}), Call(_SECOND_NAME, {}))
    return KeysAndValues(
        opening,
        after_name=Continuations(_link(bare_two, _NAME), before_key, bare.rpartition(_NAME)[2]),
        after_value=Continuations(_link(two, str(_SECOND_NUMBER)), between, call_end),
        before_value=before_value,
        before_string=before_string,
        after_string=after.removesuffix(call_end),
        escapes_strings="\\\\" in written(Call(_NAME, {_KEY: "\\"})),
    )


def _link(two_calls: str, last: str) -> str | None:
    """Returns the markup from `last` in one call to the name of the next, or None if only one call is printed."""
    first, found, _ = two_calls.partition(_SECOND_NAME)
    if not found:
        return None
    link = two_calls[first.rindex(last) + len(last) : two_calls.rindex(_SECOND_NAME)].replace(_SECOND_NAME, ANY)
    return re.sub(r"(?<![A-Za-z0-9])1(?![A-Za-z0-9])", ANY, link)  # Some templates number their calls.


def _around(text: str, *words: str) -> list[str]:
    """Returns the text before, between and after the words. Raises ValueError if one is missing."""
    pieces = []
    for word in words:
        pieces.append(text[: (at := text.index(word))])
        text = text[at + len(word) :]
    return [*pieces, text]


def _json_around(text: str, word: str) -> tuple[int, Any, int] | None:
    """Returns the start, the value and the end of the outermost JSON object or list that holds the word."""
    for start in (found.start() for found in re.finditer(r"[\[{]", text[: max(0, text.find(word))])):
        with suppress(ValueError):
            value, end = read_json_value(text, start)
            if word in text[start:end]:
                return start, value, end
    return None


def _holds(call: object) -> bool:
    return isinstance(call, dict) and _NAME in call.values() and any(isinstance(one, dict) for one in call.values())


def _written(calls: tuple[Call, ...]) -> tuple[dict[str, Any], ...]:
    pairs = zip(_IDS, calls, strict=False)
    return tuple({"type": "function", "id": one_id, "function": call._asdict()} for one_id, call in pairs)


def _tool(name: str) -> dict[str, Any]:
    properties = {key: {"type": "integer", "description": "Probes."} for key in (_KEY, _SECOND_KEY)}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Probes.", "parameters": parameters}}
