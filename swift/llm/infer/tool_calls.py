"""Finds the tool calls in an answer: in Hermes' form, in ReAct's, or as the bare object that Llama writes."""

import json
import re
import uuid
from collections.abc import Set
from typing import Any

_HERMES = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_REACT = re.compile(r"Action: *(\S+)\s*Action Input:(.*?)(?=\nAction:|\nObservation:|$)", re.DOTALL)


def split_tool_calls(text: str, offered: Set[str]) -> tuple[str, list[dict[str, Any]]]:
    """The text before the calls, and the calls in OpenAI's form. If one cannot be read, all stays text."""
    found = [(match.start(), match[1]) for match in _HERMES.finditer(text)]
    found = found or [
        (one.start(), f'{{"name": {json.dumps(one[1])}, "arguments": {one[2]}}}') for one in _REACT.finditer(text)
    ]
    found = found or [(0, text.strip().removeprefix("<|python_tag|>"))]
    try:
        functions = [json.loads(written) for _, written in found]
        if not all(function["name"] in offered for function in functions):
            return text, []
    except (ValueError, TypeError, KeyError, RecursionError):
        return text, []
    return text[: found[0][0]].rstrip(), [_as_openai(function) for function in functions]


def _as_openai(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments", function.get("parameters", {}))
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": function["name"], "arguments": written},
    }
