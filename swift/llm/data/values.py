"""Reads one of a row's values as text, an object or a list, in whichever way an exporter has kept it."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.records import FloatLiteral, decode_json

Json = Mapping[str, Any]

_LONGEST_LITERAL = 1_000_000
# NumPy prints no commas between items. Strings are matched whole, so that nothing inside them is changed.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(\s+(?=['"{]))?""")


def is_missing(value: object) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or value in ("", [], {}) or (isinstance(value, float) and math.isnan(value))


def as_text(value: object, what: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return value.text if isinstance(value, FloatLiteral) else json.dumps(value)
    if not isinstance(value, str):
        raise BadRowError(f"{what} is {kind_of(value)}, not text. Put it in double quotes.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        code = f"\\u{ord(value[error.start]):04x}"
        raise BadRowError(f"{what} has the lone surrogate {code}, which is half of a character. Remove it.") from None
    return value


def as_object(value: object, what: str) -> Json:
    if is_missing(value) or (value := decode_nested(value, what)) is None:
        return {}
    if not isinstance(value, dict):
        raise BadRowError(f"{what} is {kind_of(value)}. It must be an object.")
    as_text(json.dumps(value, ensure_ascii=False), what)  # This refuses lone surrogates.
    return value


def as_list(value: object, what: str) -> list[Any]:
    if is_missing(value) or (value := decode_nested(value, what)) is None:
        return []
    if not isinstance(value, list):
        raise BadRowError(f"{what} is {kind_of(value)}. It must be a list.")
    return value


def as_objects(value: object, what: str) -> tuple[Json, ...]:
    value = [] if is_missing(value) else decode_nested(value, what)
    if isinstance(value, dict):
        # Hugging Face's data sets keep a list of objects as an object of lists.
        if value and all(isinstance(column, list) for column in value.values()):
            value = [dict(zip(value, items, strict=False)) for items in zip(*value.values(), strict=False)]
        else:
            value = [value]
    items = []
    for number, item in enumerate(as_list(value, what), start=1):
        is_json = isinstance(item, str) and item.lstrip().startswith("{")
        items.append(decode_nested(item, f"item {number} of {what}") if is_json else item)
        if not isinstance(items[-1], dict):
            raise BadRowError(f"item {number} of {what} is {kind_of(item)}. It must be an object.")
    return tuple(items)


def decode_nested(value: object, what: str) -> Any:
    """Exporters often keep a nested value as a string: of JSON, or from pandas, as Python or NumPy prints it."""
    if not isinstance(value, str):
        return value
    try:
        return decode_json(value)
    except ValueError as error:
        literal = _ITEM_END.sub(lambda end: end[1] + ("," if end[2] else ""), value.strip()[:_LONGEST_LITERAL])
        try:
            with warnings.catch_warnings(action="ignore"):
                return decode_json(json.dumps(ast.literal_eval(literal)))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise BadRowError(f"{what} is text that is not valid JSON ({error}). Write it as JSON.") from None


def kind_of(value: object) -> str:
    names = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    return names.get(type(value), "a number")
