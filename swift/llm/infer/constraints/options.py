"""Reads and checks the fields that constrain an answer, from a request, from flags or from a row."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from swift.llm.data.bad_rows import quote
from swift.llm.data.chat.conversation import Json
from swift.llm.infer.messages import RequestError

FIELDS = ("response_format", "tool_choice", "parallel_tool_calls", "logit_bias")
_FORMATS, _MODES = ("text", "json_object", "json_schema"), ("auto", "none", "required")
_MOST_CHARACTERS = 2**18
_MOST_LEVELS = 64
_MOST_BIASES = 1024  # vLLM has room for this many.
_LARGEST_BIAS = 100


@dataclass(frozen=True)
class Constraints:
    schema: Json | None = None
    tool_choice: str = "auto"
    tool_name: str | None = None
    parallel_tool_calls: bool = True
    logit_bias: tuple[tuple[int, float], ...] = ()

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        """Reads the fields as OpenAI's API has them."""
        if not isinstance(parallel := fields.get("parallel_tool_calls", True), bool):
            raise RequestError(f"parallel_tool_calls takes true or false, not {quote(parallel)}.")
        schema = _schema(fields.get("response_format", {"type": "text"}))
        mode, name = _tool_choice(fields.get("tool_choice", "auto"))
        return cls(schema, mode, name, parallel, _logit_bias(fields.get("logit_bias", {})))

    @classmethod
    def read_short(cls, fields: Mapping[str, Any]) -> Self:
        """Reads flags and columns, which may also be JSON text, a bare schema, or the name of a format or a tool."""
        values = {name: _decoded(value) for name, value in fields.items() if value is not None}
        match form := values.get("response_format"):
            case str():
                values["response_format"] = {"type": form}
            case dict() if form.get("type") not in _FORMATS:
                named = form if "schema" in form else {"schema": form}
                values["response_format"] = {"type": "json_schema", "json_schema": named}
        if isinstance(choice := values.get("tool_choice"), str) and choice not in _MODES:
            values["tool_choice"] = {"type": "function", "function": {"name": choice}}
        return cls.read(values)

    def callable_tools(self, tools: Sequence[Json]) -> dict[str, Json]:
        """Returns the schema of the arguments for each tool whose calls the grammar must allow."""
        if self.tool_choice == "none" or (self.tool_choice == "auto" and self.schema is None):
            return {}
        functions = [tool.get("function") for tool in tools]
        offered = {one["name"]: one for one in functions if isinstance(one, dict) and isinstance(one.get("name"), str)}
        if self.tool_name is not None and self.tool_name not in offered:
            raise RequestError(f"tool_choice names {quote(self.tool_name)}, which is not among the tools.")
        if self.tool_choice == "required" and not offered:
            raise RequestError("tool_choice requires a call, and there are no tools.")
        chosen = {name: one.get("parameters") or {} for name, one in offered.items() if self.tool_name in (None, name)}
        _check_size(chosen, "tools")
        return {name: _arguments_schema(name, parameters) for name, parameters in chosen.items()}


def _schema(form: object) -> Json | None:
    match form:
        case {"type": "text" | "json_object" as kind, **others} if not any(others.values()):
            return None if kind == "text" else {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            _check_size(schema, "response_format")
            return schema
    raise RequestError(
        'response_format takes {"type": "text"}, {"type": "json_object"} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": {{...}}}}}}, not {quote(form)}.'
    )


def _tool_choice(choice: object) -> tuple[str, str | None]:
    match choice:
        case str() if choice in _MODES:
            return choice, None
        case {"type": "function", "function": {"name": str(name)}}:
            return "required", name
    raise RequestError(
        'tool_choice takes "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
        f"not {quote(choice)}."
    )


def _logit_bias(biases: object) -> tuple[tuple[int, float], ...]:
    if not isinstance(biases, dict) or len(biases) > _MOST_BIASES:
        raise RequestError(f"logit_bias takes an object of at most {_MOST_BIASES:,} token ids, each with its bias.")
    for token, bias in biases.items():
        if not (token.isascii() and token.isdecimal() and len(token) < 10):
            raise RequestError(f"logit_bias: {quote(token)} is not a token id.")
        if type(bias) not in (int, float) or not abs(bias) <= _LARGEST_BIAS:
            raise RequestError(f"logit_bias: a bias is a number from -100 to 100, and token {token} has {quote(bias)}.")
    return tuple({int(token): float(bias) for token, bias in biases.items()}.items())


def _arguments_schema(name: str, parameters: object) -> Json:
    """Arguments are an object, and a function takes only those that it lists unless its schema says otherwise."""
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f"tools: the parameters of {quote(name)} are not the schema of an object.")
    with suppress(TypeError):  # The compiler reports a malformed schema.
        lists_all = {*parameters.get("required", ())} <= {*parameters.get("properties", ())}
        has_list = "properties" in parameters or not parameters
        if has_list and lists_all and not parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}:
            return {"type": "object", "additionalProperties": False} | parameters
    return {"type": "object"} | parameters


def _check_size(schema: object, field: str) -> None:
    try:
        length = len(json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"{field}: the schema is not JSON ({error}).") from None
    if length > _MOST_CHARACTERS:
        raise RequestError(f"{field}: the schema has {length:,} characters, and the limit is {_MOST_CHARACTERS:,}.")
    level: list[Any] = [schema]
    for _ in range(_MOST_LEVELS):
        inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise RequestError(f"{field}: the schema is nested deeper than the limit of {_MOST_LEVELS} levels.")


def _decoded(value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value
