"""Reads the values of a tool call's arguments, as chat templates write them."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_JSON = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?")
_WORD = re.compile(r"true|false|null|True|False|None")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_BARE_KEY = re.compile(r"[^:{}\[\],]+")
_PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_MOST_REFERENCES = 8


def read_json_value(text: str, at: int) -> tuple[Any, int]:
    """Returns the value at an offset, and where it ends. Raises ValueError, as all readers here do."""
    return _JSON.raw_decode(text, skip_space(text, at))


def read_literal(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """Reads JSON, Python's literals, or either with bare keys and a `quote` of the template's own."""
    at = skip_space(text, at)
    if quote and quote not in "'\"" and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if found := _PYTHON_STRING.match(text, at):
        return _unescaped(found[0]), found.end()
    if found := _NUMBER.match(text, at):
        return float(found[0]) if found[1] or found[2] else int(found[0]), found.end()
    if found := _WORD.match(text, at):
        return _WORDS[found[0].lower()], found.end()
    if not text.startswith(("[", "{"), at):
        raise ValueError("no value begins here")
    is_list, items = text[at] == "[", []
    at = skip_space(text, at + 1)
    while not text.startswith("]" if is_list else "}", at):
        key, at = (None, at) if is_list else _read_key(text, at, quote)
        value, at = read_literal(text, at, quote)
        items.append((key, value))
        at = skip_space(text, at)
        at = skip_space(text, at + text.startswith(",", at))
    return [value for _, value in items] if is_list else dict(items), at + 1


def typed(text: str, name: str, parameters: object) -> Any:
    """Converts an argument that has no quotes. Only the tool's schema tells the text "3" from the number."""
    properties = parameters.get("properties", parameters) if isinstance(parameters, Mapping) else None
    declared = _declared_types(properties.get(name) if isinstance(properties, Mapping) else None, parameters)
    with suppress(ValueError, RecursionError):
        value, end = read_literal(text, 0)
        fits = not declared or any(type(value) in _TYPES.get(kind, ()) for kind in declared)
        if not text[end:].strip() and not isinstance(value, str) and (fits or "string" not in declared):
            return value
    return text


def skip_space(text: str, at: int) -> int:
    return found.end() if (found := _SPACE.match(text, at)) else at


def _read_key(text: str, at: int, quote: str) -> tuple[str, int]:
    if text.startswith(("'", '"', quote or '"'), at) or not (bare := _BARE_KEY.match(text, at)):
        key, at = read_literal(text, at, quote)
    else:
        key, at = bare[0].strip(), bare.end()
    if not text.startswith(":", at := skip_space(text, at)):
        raise ValueError("a key has no value")
    return str(key), at + 1


def _unescaped(quoted: str) -> str:
    with suppress(ValueError):
        return str(_JSON.decode(quoted))
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape stays as it is.
            return str(ast.literal_eval(quoted.replace("\n", "\\n")))
    except SyntaxError:
        raise ValueError("a string has a bad escape") from None


def _declared_types(schema: object, root: object, depth: int = 0) -> set[str]:
    if not isinstance(schema, Mapping) or depth > _MOST_REFERENCES:
        return set()
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for part in reference.split("/")[1:]:
            target = target.get(part) if isinstance(target, Mapping) else None
        return _declared_types(target, root, depth + 1)
    types = {_type_name(kind) for kind in _as_list(schema.get("type"))}
    types |= {"null"} if schema.get("nullable") else set()
    for choice in (choice for key in ("anyOf", "oneOf", "allOf") for choice in _as_list(schema.get(key))):
        types |= _declared_types(choice, root, depth + 1)
    listed = _as_list(schema.get("enum", schema.get("const")))
    return types or ({"string"} if listed and all(isinstance(value, str) for value in listed) else set())


def _type_name(kind: object) -> str:
    """Data sets also write Python's names, as in "str, optional"."""
    word = re.split(r"\W", str(kind).lower())[0]
    return _PYTHON_TYPES.get(word, word)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
