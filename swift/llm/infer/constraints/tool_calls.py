"""The grammar of tool calls in a template's own markup. It allows only text that the syntax reads back as valid."""

import json
import re
from collections.abc import Mapping
from typing import Any

from swift.llm.data.chat.conversation import Json
from swift.llm.infer.constraints.lark import MOST_UNORDERED, Lark, either
from swift.llm.infer.parsing.calls import Continuations, JsonObjects, KeysAndValues, NamedJson, Syntax
from swift.llm.infer.parsing.values import typed

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", *_DEFINITIONS}
_PLAIN_NAME = re.compile(r"\w[\w.-]{0,127}")
_FIRST_MARKER = re.compile(r"\s*<[^<>]+>")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_MOST_LEVELS = 4  # References and unions are followed this far.


class InexpressibleError(Exception):
    """The markup cannot hold a tool to its schema."""


def calls_grammar(lark: Lark, syntax: Syntax, tools: Mapping[str, Json], several: bool) -> str:
    """`tools` maps names to the schemas of their arguments."""
    if not isinstance(syntax, JsonObjects) and not all(map(_PLAIN_NAME.fullmatch, tools)):
        raise InexpressibleError
    opening = lark.markup(syntax.opening.lstrip())
    if isinstance(syntax, KeysAndValues):
        return f"{opening} {_KeysAndValues(lark, syntax, several).calls(tools)}"
    assert isinstance(syntax, JsonObjects | NamedJson)
    call = lark.rule(either(_json_call(lark, syntax, *tool) for tool in tools.items()))
    if isinstance(syntax, JsonObjects) and syntax.in_list:
        more = f'("," {lark.space()} {call})*' if several else ""
        return f'{opening} "[" {lark.space()} {call} {more} {lark.space()} "]" {lark.markup(syntax.end)}'
    more = f"({lark.markup(syntax.link)} {call})*" if several and syntax.link is not None else ""
    return f"{opening} {call} {more} {lark.markup(syntax.end)}"


def _json_call(lark: Lark, syntax: JsonObjects | NamedJson, name: str, schema: Json) -> str:
    if isinstance(syntax, NamedJson):
        return f"{lark.markup(name + syntax.after_name)} {lark.json(schema)}"
    start = json.dumps({syntax.name_key: name, syntax.arguments_key: 0}, ensure_ascii=False).removesuffix("0}")
    return f'{json.dumps(start)} {lark.json(schema)} "}}"'


class _KeysAndValues:
    """A value is JSON, or a string between markers, which only a simple schema can constrain."""

    def __init__(self, lark: Lark, syntax: KeysAndValues, several: bool) -> None:
        self._lark, self._syntax, self._several = lark, syntax, several
        after = syntax.after_value
        marker = _FIRST_MARKER.match(syntax.after_string + after.end)
        closing = marker[0][len(syntax.after_string) :] if marker else ""
        is_shared = all(way.startswith(closing) for way in (after.before_key, after.link or closing))
        self._closing = closing if is_shared else ""  # This markup follows every value, whatever comes next.
        self._has_bare_strings = marker is not None and is_shared and not syntax.escapes_strings

    def calls(self, tools: Mapping[str, Json]) -> str:
        lark = self._lark
        last = lark.rule(either(self._call(name, schema, is_last=True) for name, schema in tools.items()))
        if not self._several or None in (self._syntax.after_name.link, self._syntax.after_value.link):
            return last
        return f"{either(self._call(name, schema, is_last=False) for name, schema in tools.items())}* {last}"

    def _call(self, name: str, schema: Json, is_last: bool) -> str:
        lark, properties, required = self._lark, schema.get("properties", {}), schema.get("required", [])
        is_simple = _keywords(schema) <= {"type", "properties", "required", "additionalProperties"}
        is_closed = schema.get("additionalProperties") is False and {*required} <= {*properties}
        has_plain_keys = len(properties) <= MOST_UNORDERED and all(map(_PLAIN_NAME.fullmatch, properties))
        if not (is_simple and is_closed and has_plain_keys) or _OTHER_REFERENCE.search(json.dumps(schema)):
            raise InexpressibleError

        def continuations(ways: Continuations, written: str) -> tuple[str, str]:
            ending = ways.end if is_last else str(ways.link)
            return lark.markup(ways.before_key.removeprefix(written)), lark.markup(ending.removeprefix(written))

        first, bare_end = continuations(self._syntax.after_name, "")
        between, end = continuations(self._syntax.after_value, self._closing)
        keys = sorted(properties, key=lambda key: key not in required)
        arguments = [lark.rule(f"{lark.markup(key)} {self._value(key, schema)}") for key in keys]
        forms = [lark.any_order(arguments, len({*required}), first, between, end)] if arguments else []
        return f"{lark.markup(name)} {either(forms if required else [*forms, bare_end])}"

    def _value(self, key: str, root: Json) -> str:
        lark, syntax, schema = self._lark, self._syntax, root["properties"][key]
        if not isinstance(schema, dict):
            raise InexpressibleError
        choices = _choices(schema, root)
        strings = [one for one in choices if one.get("type") == "string" or isinstance(one.get("const"), str)]
        others = [one for one in choices if one not in strings]
        bare = [*filter(None, map(_as_terminal, strings))] if self._has_bare_strings else []
        # Where strings have no quotes, the reader tells a value's type from the schema, and must have no choice.
        is_unquoted = syntax.before_value == syntax.before_string
        if is_unquoted:
            is_nullable = all(one.get("type") == "null" or one == {"const": None} for one in others)
            listed = [one["const"] for one in strings if "const" in one]
            is_vague = any(not one.keys() & {"type", "const"} for one in others)
            if is_vague or (strings and not is_nullable) or len(bare) < len(strings):
                raise InexpressibleError
            if any(typed(text, key, root) != text for text in listed):
                raise InexpressibleError
            bare += ['"null"', '"None"'] if strings and others else []
        forms = []
        if bare:
            text = lark.text_until(syntax.after_string + self._closing, either(bare))
            forms.append(f"{lark.markup(syntax.before_string)} {text}")
        if not (bare and is_unquoted):
            definitions = {name: root[name] for name in _DEFINITIONS if name in root and "$ref" in json.dumps(schema)}
            value = lark.json(schema | definitions)
            forms.append(f"{lark.markup(syntax.before_value)} {value} {lark.markup(self._closing)}")
        return either(forms)


def _choices(schema: Any, root: Json, level: int = 0) -> list[Json]:
    """Splits a schema into alternatives of one type or one value each, as far as that is simple."""
    if not isinstance(schema, dict) or level > _MOST_LEVELS:
        raise InexpressibleError
    keywords, kind = _keywords(schema), schema.get("type")
    if not keywords:
        return [{"type": "string"}]
    if keywords == {"$ref"}:
        _, section, name = schema["$ref"].split("/", 2)
        return _choices(root[section].get(name), root, level + 1)
    if keywords in ({"anyOf"}, {"oneOf"}):
        return [choice for one in schema[keywords.pop()] for choice in _choices(one, root, level + 1)]
    if keywords - {"type"} in ({"enum"}, {"const"}) and kind in (None, "string"):
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        return [{"const": value} for value in values if kind is None or isinstance(value, str)]
    own = {name: schema[name] for name in keywords}
    return [own | {"type": one} for one in kind] if isinstance(kind, list) else [own]


def _as_terminal(string: Json) -> str | None:
    if string.keys() == {"const"}:
        return json.dumps(string["const"])
    if string.keys() <= {"type", "minLength", "maxLength"}:
        return f"/(?s:.{{{string.get('minLength', 0)},{string.get('maxLength', '')}}})/"
    return None


def _keywords(schema: Json) -> set[str]:
    return schema.keys() - _ANNOTATIONS
