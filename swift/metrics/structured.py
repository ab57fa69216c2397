"""Scores of JSON answers and of tool calls, from 0 to 1. Spacing and the order of keys never count."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

FIELD_PREFIX = "json_fields/"

_ABSENT = object()
_FENCE = re.compile(r"```(?:json)?(.*?)```(?=[^\S\n]*(?:\n|\Z))", re.DOTALL | re.IGNORECASE)
_CALL = re.compile(r"(?:<tool_call>|<\|python_tag\|>|Action: ?(?P<name>.{1,200})\nAction Input:)\s*")
_DEEPEST = 100  # A value that is nested deeper counts as invalid, well before Python's stack ends.


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _no_constant(text: str) -> None:
    raise ValueError(f"{text} is not JSON")


_DECODER = json.JSONDecoder(parse_float=_number, parse_constant=_no_constant)


def read_json_answer(text: str, default: Any = None) -> Any:
    """Returns the value of the whole text, of what follows its reasoning, or of the first fenced block in that."""
    answer = _after_reasoning(text)
    fenced = _FENCE.match(answer, max(0, answer.find("```")))
    for candidate in text, answer, fenced[1] if fenced else "":
        with suppress(ValueError, RecursionError):
            return _shallow(_DECODER.decode(candidate.strip()))
    return default


def json_scores(response: str, label: str | None) -> dict[str, float]:
    """A label that is not JSON leaves only `json_valid`."""
    given, expected = (read_json_answer(text, _ABSENT) for text in (response, label or ""))
    scores = {"json_valid": float(given is not _ABSENT)}
    if expected is _ABSENT:
        return scores
    fields = list(_fields(given, expected, ()))
    scores["json_match"] = float(_are_equal(given, expected))
    scores["json_fields"] = sum(is_right for _, is_right in fields) / len(fields)
    return scores | {FIELD_PREFIX + ".".join(path): float(is_right) for path, is_right in fields if path}


def tool_call_scores(response: str, label: str) -> dict[str, float]:
    """Calls may come in any order. Where the label has none, the answer must have none."""
    given, expected = _calls(response), _calls(label)
    names = [Counter(name for name, _ in calls) for calls in (given, expected)]
    return {
        "tool_call_match": float(Counter(given) == Counter(expected)),
        "tool_name_match": float(names[0] == names[1]),
    }


def _fields(given: Any, expected: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Yields each of the label's leaves, and whether the answer has it. A list is one leaf."""
    if not isinstance(expected, dict) or not expected:
        yield path, _are_equal(given, expected)
        return
    for key, value in expected.items():
        yield from _fields(given.get(key, _ABSENT) if isinstance(given, dict) else _ABSENT, value, (*path, key))


def _calls(text: str) -> list[tuple[str, str]]:
    """Reads Hermes' form, ReAct's and bare JSON. A call that cannot be read has no name, and its text as arguments."""
    text, calls, at = _after_reasoning(text), list[tuple[str, str]](), 0
    with suppress(ValueError, RecursionError):
        return _named(_DECODER.decode(text.strip()), needs_arguments=True)
    while found := _CALL.search(text, at):
        try:
            value, at = _DECODER.raw_decode(text, found.end())
            calls += _named({"name": found["name"].strip(), "arguments": value} if found["name"] else value)
        except (ValueError, RecursionError):
            return [*calls, ("", text[found.start() :].strip())]
    return calls


def _named(value: Any, needs_arguments: bool = False) -> list[tuple[str, str]]:
    calls = []
    for call in value if isinstance(value, list) else [value]:
        keys = [key for key in ("arguments", "parameters") if isinstance(call, dict) and key in call]
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or (needs_arguments and not keys):
            raise ValueError("this is no call")
        arguments = call[keys[0]] if keys else {}
        if isinstance(arguments, str):  # OpenAI's form holds them as text.
            arguments = read_json_answer(arguments, arguments)
        calls.append((call["name"], _canonical(arguments or {})))
    return calls


def _after_reasoning(text: str) -> str:
    return text.partition("</think>")[2] if "</think>" in text else text


def _shallow(value: Any) -> Any:
    level = [value]
    for _ in range(_DEEPEST):
        containers = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [item for items in containers for item in items]):
            return value
    raise ValueError("it is nested too deeply")


def _are_equal(given: Any, expected: Any) -> bool:
    """They are compared as text, since Python takes true for 1."""
    return given is not _ABSENT and _canonical(given) == _canonical(expected)


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
