"""Turns text from a command line, a YAML file or a Python caller into a flag's declared type."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


def without_none(annotation: Any) -> Any:
    """Returns `X` for `X | None`, and any other annotation as it is."""
    if get_origin(annotation) in (Union, UnionType):
        (annotation,) = (option for option in get_args(annotation) if option is not NoneType)
    return annotation


def convert(value: Any, annotation: Any) -> Any:
    """Raises a ValueError that completes the sentence "the flag takes ..."."""
    kind = without_none(annotation)
    is_a_word = kind is str or (isinstance(value, str) and value.lower() in get_args(kind))
    if kind is not annotation and (value is None or (not is_a_word and value in ("None", "none", "null"))):
        return None
    origin = get_origin(kind)
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(convert(item, get_args(kind)[0]) for item in items)
    if origin is Literal:
        return _choice(value, get_args(kind))
    if origin is Mapping:
        return _mapping(value)
    return {bool: _boolean, int: _integer, float: _number, str: _text}[kind](value)


def _boolean(value: Any) -> bool:
    if str(value).lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[str(value).lower()]


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise ValueError("a number")
    return number


def _integer(value: Any) -> int:
    with suppress(ValueError):
        return int(str(value))
    with suppress(ValueError):
        if (number := _number(value)).is_integer():  # This accepts 1e3.
            return int(number)
    raise ValueError("a whole number")


def _text(value: Any) -> str:
    if isinstance(value, Mapping):  # Some flags take a word or JSON, and a YAML file may give the JSON as a mapping.
        return json.dumps(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise ValueError("text")
    return str(value)


def _choice(value: Any, choices: tuple[str, ...]) -> str:
    # YAML 1.1 reads the word `no` as false, and a Python caller may pass `torch.bfloat16`.
    word = "no" if value is False else str(value).lower().removeprefix("torch.")
    if word not in choices:
        raise ValueError("one of " + ", ".join(choices))
    return word


def _mapping(value: Any) -> dict[str, Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"a JSON object ({error})") from None
    if not isinstance(value, Mapping):
        raise ValueError("a JSON object")
    return dict(value)


def number_from_text(value: object) -> object:
    """YAML reads `1e-6` as text, also inside a mapping whose values have no declared type."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
