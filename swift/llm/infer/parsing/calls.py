"""The ways in which tool calls are written. Each is made of a template's own markup, and reads calls back."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from swift.llm.infer.parsing.values import read_json_value, read_literal, skip_space, typed

ANY = "\0"  # In markup this stands for a word that varies, such as a call's id.
Offered = Mapping[str, object]  # This maps each tool's name to the schema of its parameters.

_PUNCTUATION = frozenset("\"'=(){}")  # A key holds none of these that its own markup has.
_VARIED_HEADER = r"(?![\w.-])[^{]{0,100}(?=\{)"
_BEFORE_JSON = r'(?=\s*[\[{"\d])'
_MOST_STARTS = 16  # Each false start costs a scan of the remaining text.


class Call(NamedTuple):
    name: str
    arguments: Any


class Syntax(Protocol):
    @property
    def opening(self) -> str:
        """This markup comes before the first call. If it is empty, the calls are the whole text."""

    def read(self, text: str, at: int, offered: Offered) -> tuple[list[Call], int]:
        """Returns the calls that follow an opening, and where their markup ends. Raises ValueError."""


@dataclass(frozen=True)
class JsonObjects:
    """Each call is a JSON object with the name in it, or all are in one list: Hermes, Llama, Mistral."""

    opening: str
    link: str | None
    end: str
    name_key: str = "name"
    arguments_key: str = "arguments"
    in_list: bool = False

    def read(self, text: str, at: int, offered: Offered) -> tuple[list[Call], int]:
        calls = []
        while True:
            value, at = read_json_value(text, at)
            for one in value if isinstance(value, list) else [value]:
                if not isinstance(one, dict) or not isinstance(name := one.get(self.name_key), str):
                    raise ValueError("a call has no name")
                keys = (key for key in (self.arguments_key, "arguments", "parameters") if key in one)
                calls.append(Call(name, next(map(one.get, keys), {})))
            link = None if self.link is None else pattern(self.link).match(text, at)
            if link is None or not text.startswith("{", link.end()):
                return calls, _past_end(self.end, text, at)
            at = link.end()


@dataclass(frozen=True)
class NamedJson:
    """The name is in the markup, and the arguments are a JSON object: gpt-oss, DeepSeek, ReAct."""

    opening: str
    link: str | None
    end: str
    after_name: str

    def read(self, text: str, at: int, offered: Offered) -> tuple[list[Call], int]:
        calls = []
        while True:
            # Models vary the header between a name and its arguments, more than their templates do.
            either = re.compile(f"{_regex(self.after_name)}{_BEFORE_JSON}|{_VARIED_HEADER}")
            name, header = _read_name(text, at, offered, either)
            arguments, at = read_json_value(text, header.end())
            calls.append(Call(name, arguments))
            link = None if self.link is None else pattern(self.link).match(text, at)
            if link is None or not text.startswith(tuple(offered), link.end()):
                return calls, _past_end(self.end, text, at)
            at = link.end()


@dataclass(frozen=True)
class Continuations:
    """What may follow a name or a value: another call, an argument's key, or the end."""

    link: str | None
    before_key: str
    end: str


@dataclass(frozen=True)
class KeysAndValues:
    """Each argument has markup of its own: Qwen3.5's and GLM's tags, Gemma's braces, LFM's Python."""

    opening: str
    after_name: Continuations
    after_value: Continuations
    before_value: str
    before_string: str
    after_string: str
    escapes_strings: bool

    def read(self, text: str, at: int, offered: Offered) -> tuple[list[Call], int]:
        calls = []
        while True:
            name, found = _read_name(text, at, offered, self._next(self.after_name, ""))
            arguments = {}
            while key := found["key"]:
                arguments[key], found = self._read_value(text, found, offered[name])
            calls.append(Call(name, arguments))
            if found["link"] is None:
                return calls, found.end()
            at = found.end()

    def _read_value(self, text: str, before: re.Match[str], parameters: object) -> tuple[Any, re.Match[str]]:
        at, is_string = before.end(), before["string"] is not None
        if self.before_value == self.before_string:
            end = at
            # A string inside a list or an object may hold the closing markup.
            if text.startswith(("[", "{"), at) and typed("[]", before["key"], parameters) != "[]":
                with suppress(ValueError):
                    end = read_json_value(text, at)[1]
            found = _must(self._next(self.after_value, "").search(text, end))
            return typed(text[at : found.start()], before["key"], parameters), found
        if is_string and not self.escapes_strings:
            found = _must(self._next(self.after_value, self.after_string).search(text, at))
            return text[at : found.start()], found
        start = at - len(self.after_string) if is_string else at
        value, at = read_literal(text, start, self.after_string)
        return value, _must(self._next(self.after_value, "").match(text, skip_space(text, at)))

    def _next(self, ways: Continuations, quote: str) -> re.Pattern[str]:
        string, other = (_regex(markup, exact_end=True) for markup in (self.before_string, self.before_value))
        link = "(?!)" if ways.link is None else _regex(ways.link, exact_start=True)
        own = re.escape("".join(sorted(_PUNCTUATION & {*ways.before_key, *self.before_string, *ways.end})))
        key = rf"(?P<key>[^\n<>{own}]{{1,200}}?)"
        argument = f"{_regex(ways.before_key, exact_start=True)}{key}(?:(?P<string>{string})|{other})"
        end = _regex(ways.end, exact_start=True) if ways.end.strip() else r"\s*\Z"
        return re.compile(rf"{re.escape(quote)}(?:(?P<link>{link}(?=\w))|{argument}|{end})")


HERMES = JsonObjects("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
REACT = NamedJson("Action: ", None, "", "\nAction Input: ")
USUAL: tuple[Syntax, ...] = (
    HERMES,
    REACT,
    JsonObjects("<|python_tag|>", None, ""),
    JsonObjects("", None, ""),
)
"""These are read whatever the template, since tools may have been written into the text."""


def find_calls(text: str, syntax: Syntax, offered: Offered, is_start: bool) -> tuple[str, list[Call], str] | None:
    """Returns the text before, the calls, and the text after, or None if any call is unreadable or not offered.

    `is_start` says that no text came before.
    """
    pieces, calls, at, failures = [], list[Call](), 0, 0
    opening = pattern(syntax.opening)
    if not syntax.opening.strip():
        with suppress(ValueError, RecursionError):
            calls, at = syntax.read(text, 0, offered)
        whole = is_start and calls and not text[at:].strip() and all(call.name in offered for call in calls)
        return ("", calls, "") if whole else None
    cursor = 0
    while (found := opening.search(text, cursor)) and failures < _MOST_STARTS:
        try:
            more, cursor = syntax.read(text, found.end(), offered)
        except (ValueError, RecursionError):
            if calls:
                return None
            cursor, failures = found.end(), failures + 1  # The text may only mention the markup.
            continue
        pieces.append(text[at : found.start()])
        calls, at = calls + more, cursor
    if not calls or any(call.name not in offered for call in calls):
        return None
    return pieces[0], calls, "".join([*pieces[1:], text[at:]]).rstrip()


def trigger(syntax: Syntax) -> str:
    """Returns the text that shows that a stream may be starting a call."""
    return re.split(rf"[\s{ANY}]", syntax.opening.strip())[0]


@lru_cache(maxsize=256)
def pattern(markup: str) -> re.Pattern[str]:
    """Matches markup with any white space in and around it, but begins at its first other character in a search."""
    return re.compile(r"(?:(?<!\s)\s+)?" + _regex(markup.strip()) + r"\s*")


@lru_cache(maxsize=256)
def _regex(markup: str, exact_start: bool = False, exact_end: bool = False) -> str:
    """White space in markup is optional and of any length, but beside a value it takes none of the value's own."""
    parts = re.split(r"(\s+)", markup)
    for index, part in enumerate(parts):
        is_first, is_last = index == 1 and not parts[0], index == len(parts) - 2 and not parts[-1]
        if index % 2 == 0:
            parts[index] = r"[^\s<>]*?".join(map(re.escape, part.split(ANY)))
        elif (is_first and exact_start) or (is_last and exact_end):
            parts[index] = f"(?:{re.escape(part)})?" if markup.strip() else re.escape(part)
        else:
            parts[index] = r"\s*"
    return "".join(parts)


def _read_name(text: str, at: int, offered: Offered, following: re.Pattern[str]) -> tuple[str, re.Match[str]]:
    for name in sorted(offered, key=len, reverse=True):
        if text.startswith(name, at) and (found := following.match(text, at + len(name))):
            return name, found
    raise ValueError("no tool of this name is offered")


def _past_end(end: str, text: str, at: int) -> int:
    """A model may stop before the closing markup of a call that is whole."""
    if not text[at:].strip():
        return len(text)
    return _must(pattern(end).match(text, at) or pattern(end).match(text, skip_space(text, at))).end()


def _must(found: re.Match[str] | None) -> re.Match[str]:
    if found is None:
        raise ValueError("the markup breaks off")
    return found
