"""Records -> conversations. Whatever would change what is learned is kept or refused, never passed over."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from swift.llm.data import media
from swift.llm.data.faults import BadRowError, quote
from swift.llm.data.media import MARKS, Media
from swift.llm.data.records import decode_json

ROLES = ("system", "user", "assistant", "tool")

_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_INTERPRETED_KEYS = frozenset({"role", "content", "tool_calls", "loss", "weight", "loss_scale", *_REASONING_KEYS})

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    trained: bool = False
    reasoning: str = ""
    tool_calls: tuple[Json, ...] = ()
    extras: Json = field(default_factory=dict)
    """Keys such as `name` and `tool_call_id`, which mean something only to the template."""
    media: tuple[Media, ...] = ()
    """What the marks in `content` stand for."""


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Json, ...] = ()
    template_options: Json = field(default_factory=dict)


def parse_conversation(row: object, default_system: str | None = None) -> Conversation:
    """Checks a decoded row. Its own system prompt, as a message or a column, wins over `default_system`."""
    if not isinstance(row, dict):
        raise BadRowError(f"the row is {_kind(row)}, not an object. Each line must look like {_EXAMPLE}.")
    if "messages" not in row:
        raise BadRowError(f'no "messages" among the columns {quote(list(row))}. Each line must look like {_EXAMPLE}.')
    items = _objects(row["messages"], '"messages"')
    messages = [_message(item, f"message {number}") for number, item in enumerate(items, start=1)]
    if not any(message.role == "assistant" for message in messages):
        raise BadRowError("no assistant message, so there is nothing to learn. Add the answer, or remove the row.")

    messages = _with_media(messages, row)
    if messages[0].role != "system" and (system := _text(row.get("system"), '"system"') or default_system):
        messages.insert(0, Message("system", system))
    tools = _objects(row.get("tools"), '"tools"')
    options = _object(row.get("chat_template_kwargs") or {}, '"chat_template_kwargs"')
    return Conversation(tuple(messages), tools, options)


def _with_media(messages: list[Message], row: Json) -> list[Message]:
    columns = media.from_columns(row)
    if not any(columns.values()) and not any(message.media for message in messages):
        return messages
    asking = {index: message for index, message in enumerate(messages) if message.role != "assistant"}
    first = next((index for index, message in asking.items() if message.role == "user"), None)
    for kind, items in reversed(columns.items()):
        # As in ms-swift, media that have no tags at all open the first user message.
        untagged = not any(f"<{kind}>" in m.content or Media(kind) in m.media for m in asking.values())
        if untagged and first is not None:
            asking[first] = replace(asking[first], content=f"<{kind}>" * len(items) + asking[first].content)
    placed = media.place([(message.content, message.media) for message in asking.values()], columns)
    for index, (content, shown) in zip(list(asking), placed, strict=True):
        asking[index] = replace(asking[index], content=content, media=shown)
    return [asking.get(index, message) for index, message in enumerate(messages)]


def _message(item: Json, where: str) -> Message:
    if "role" not in item:
        raise BadRowError(f'{where} has the keys {quote(list(item))}. It needs "role" and "content".')
    role = item["role"].strip().lower() if isinstance(item["role"], str) else None
    if role not in ROLES:
        raise BadRowError(f"{where} has the unknown role {quote(item['role'])}. Use one of: {', '.join(ROLES)}.")
    _refuse_media(item, where)
    if item.get("function_call"):
        raise BadRowError(f'{where} has a "function_call". Write it as "tool_calls".')

    reasoning = next((_text(item[key], f'"{key}" of {where}') for key in _REASONING_KEYS if item.get(key)), "")
    calls = tuple(_tool_call(call, where) for call in _objects(item.get("tool_calls"), f'"tool_calls" of {where}'))
    trained = _trained(item, where, default=role == "assistant")
    if role != "assistant" and (reasoning or calls or trained):
        raise BadRowError(
            f"{where} is a {role} message, and only an assistant's can have reasoning, tool calls or a loss. "
            "Remove that key, or change the role."
        )
    if item.get("content") is None and not calls and not reasoning:
        raise BadRowError(f'{where} has no "content". Give it its text.')
    extras = {key: value for key, value in item.items() if key not in _INTERPRETED_KEYS and value is not None}
    content, shown = _content(item.get("content"), where)
    if shown and role == "assistant":
        raise BadRowError(f"{where} is an answer with a part of type {shown[0].kind!r}. Answers can hold only text.")
    return Message(role, content, trained, reasoning, calls, _object(extras, where), shown)


def _content(content: object, where: str) -> tuple[str, tuple[Media, ...]]:
    if not isinstance(content, list):
        return _text(content, f'"content" of {where}'), ()
    texts, shown = [], []
    for part in content:
        if isinstance(part, dict) and (item := media.from_part(part, where)):
            texts.append(MARKS[item.kind])
            shown.append(item)
            continue
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text"):
            raise BadRowError(f"{where} has a part of type {quote(kind)}, which is not text, image or video.")
        text = part.get("text") if isinstance(part, dict) else part
        if text is None:
            raise BadRowError(f'{where} has a part with no text. Write parts as {{"type": "text", "text": "..."}}.')
        texts.append(_text(text, f"a part of {where}"))
    return "".join(texts), tuple(shown)


def _trained(item: Json, where: str, default: bool) -> bool:
    """ms-swift's `loss` and `loss_scale` and OpenAI's `weight` all switch a message off."""
    switches = {key: item[key] for key in ("loss", "weight", "loss_scale") if item.get(key) is not None}
    for key, value in switches.items():
        if value not in (True, False):
            raise BadRowError(f'"{key}" of {where} is {quote(value)}. Use true or false, or 1 or 0.')
    return all(switches.values()) if switches else default


def _tool_call(call: Json, where: str) -> Json:
    """OpenAI's form, but with arguments as an object, which is what chat templates expect."""
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError(
            f'a tool call of {where} has no name. Write {{"function": {{"name": ..., "arguments": ...}}}}.'
        )
    arguments = _object(function.get("arguments") or {}, f'"arguments" of a tool call of {where}')
    rest = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return {"type": "function", **rest, "function": {"name": function["name"], "arguments": arguments}}


def _refuse_media(item: Json, where: str) -> None:
    for key, value in item.items():
        if value and key.lower() in _MEDIA_KEYS:
            raise BadRowError(f'{where} has "{key}". Make that a column of the row, or a part of "content".')


def _text(value: object, what: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise BadRowError(f"{what} is {_kind(value)}, not text. Put it in double quotes.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRowError(
            f"{what} has the lone surrogate \\u{ord(value[error.start]):04x}, which is half of a character. Remove it."
        ) from None
    return value


def _object(value: object, what: str) -> Json:
    value = _unquoted(value, what)
    if not isinstance(value, dict):
        raise BadRowError(f"{what} is {_kind(value)}. It must be an object.")
    if value:
        _text(json.dumps(value, ensure_ascii=False), what)
    return value


def _objects(value: object, what: str) -> tuple[Json, ...]:
    if value is None or value == "":
        return ()
    value = _unquoted(value, what)
    if not isinstance(value, list):
        raise BadRowError(f"{what} is {_kind(value)}. It must be a list of objects.")
    for number, item in enumerate(value, start=1):
        if not isinstance(item, dict):
            raise BadRowError(f"item {number} of {what} is {_kind(item)}. It must be an object.")
    return tuple(value)


def _unquoted(value: object, what: str) -> object:
    """Exporters often keep a nested value as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return decode_json(value)
    except ValueError as error:
        raise BadRowError(f"{what} is text that is not valid JSON ({error}). Write it as JSON.") from None


def _kind(value: object) -> str:
    names = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    return names.get(type(value), "a number")
