"""Rows -> conversations. Whatever would change what is learned is kept or refused, never passed over."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from swift.llm.data import columns, media_references
from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.data.chat import layouts
from swift.llm.data.media_references import MARKS, Media
from swift.llm.data.values import Json, as_object, as_objects, as_text, is_missing, kind_of

__all__ = ["Conversation", "Json", "Message", "ParseOptions", "parse_conversation"]

_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SWITCH_KEYS = ("loss", "weight", "loss_scale")
_INTERPRETED_KEYS = frozenset({"role", "content", "tool_calls", *_SWITCH_KEYS, *_REASONING_KEYS})
_GROUNDING_TAGS = ("<ref-object>", "<bbox>")
_WORDS = {"true": True, "false": False, "1": True, "0": False}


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
    untrained_parts: frozenset[int] = frozenset()
    """The parts of a trained answer that are not: 0 for its text, and its tool calls from 1."""
    part_ends: tuple[int, ...] = ()
    """Where the parts but the last end in `content`, once the calls have been written into it."""

    def first_parts(self) -> list["Message"]:
        """The answer with no tool call, with one, and so on up to all but the last."""
        by_calls = [replace(self, tool_calls=self.tool_calls[:count]) for count in range(len(self.tool_calls))]
        return by_calls or [replace(self, content=self.content[:end]) for end in self.part_ends]


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Json, ...] = ()
    template_options: Json = field(default_factory=dict)
    is_plain_text: bool = False
    unused_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class ParseOptions:
    columns: Mapping[str, str] = field(default_factory=dict)
    last_round_only: bool = False
    needs_question: bool = True
    needs_answer: bool = True


def named_columns(row: object, renames: Mapping[str, str]) -> Json:
    if not isinstance(row, dict):
        raise BadRowError(f'the row is {kind_of(row)}, not an object such as {{"messages": [...]}}.')
    return columns.rename(row, renames)


def parse_conversation(
    row: object, default_system: str | None = None, options: ParseOptions | None = None
) -> Conversation:
    """Checks a decoded row. Its own system prompt, as a message or a column, wins over `default_system`."""
    options = options or ParseOptions()
    row = named_columns(row, options.columns)
    items = layouts.messages_of(row, options.needs_question, options.needs_answer)
    last_answer = max(
        (index for index, item in enumerate(items) if item["role"] in ("assistant", "tool_call")), default=0
    )
    last_question = max((index for index, item in enumerate(items[:last_answer]) if item["role"] == "user"), default=0)
    messages: list[Message] = []
    for index, item in enumerate(items):
        message = _message(item, f"message {index + 1}", trains=not options.last_round_only or index >= last_question)
        if item["role"] == "tool_call" and messages and messages[-1].role == "assistant":
            message = _joined(messages.pop(), message)
        messages.append(message)
    if not messages or (options.needs_answer and not any(message.role == "assistant" for message in messages)):
        raise BadRowError("no assistant message, so there is nothing to learn. Add the answer, or remove the row.")
    is_plain_text = options.needs_answer and len(messages) == 1 and not messages[0].tool_calls
    _refuse_grounding(messages, row)
    messages = _with_media(messages, row)
    system = as_text(row.get(layouts.first_of(row, columns.SYSTEM) or ""), '"system"') or default_system
    if messages[0].role != "system" and system and not is_plain_text:
        messages.insert(0, Message("system", system))
    tools = as_objects(row.get(layouts.first_of(row, ("tools", "functions")) or ""), '"tools"')
    variables = as_object(row.get("chat_template_kwargs"), '"chat_template_kwargs"')
    return Conversation(
        tuple(messages), tuple(map(_tool, tools)), variables, is_plain_text, (*layouts.unused_columns(row),)
    )


def _refuse_grounding(messages: list[Message], row: Json) -> None:
    """ms-swift fills these tags from the column. Each model spells boxes in its own way, which no template states."""
    objects = next((value for name, value in row.items() if columns.plain(name) == "objects"), None)
    if is_missing(objects) or (isinstance(objects, str) and objects.strip() in ("", "{}", "[]", "null")):
        return
    texts = [f"{message.content}{message.reasoning}{message.tool_calls}" for message in messages]
    if any(tag in text for tag in _GROUNDING_TAGS for text in texts):
        raise BadRowError(
            'grounding rows are not supported: <ref-object> and <bbox> tags are not filled in from the "objects" '
            "column. Write each name and box into the text in the model's own format and coordinates, such as "
            '{"bbox_2d": [x1, y1, x2, y2], "label": "cat"} for Qwen-VL, and remove "objects".'
        )


def _with_media(messages: list[Message], row: Json) -> list[Message]:
    given = media_references.from_columns(row)
    if not any(given.values()) and not any(message.media for message in messages):
        return messages
    asking = {index: message for index, message in enumerate(messages) if message.role != "assistant"}
    first = next((index for index, message in asking.items() if message.role == "user"), None)
    for kind, items in reversed(given.items()):
        # As in ms-swift, media that have no tags at all open the first user message.
        untagged = not any(f"<{kind}>" in m.content or Media(kind) in m.media for m in asking.values())
        if untagged and first is not None:
            asking[first] = replace(asking[first], content=f"<{kind}>" * len(items) + asking[first].content)
    placed = media_references.place([(message.content, message.media) for message in asking.values()], given)
    for index, (content, shown) in zip(list(asking), placed, strict=True):
        asking[index] = replace(asking[index], content=content, media=shown)
    return [asking.get(index, message) for index, message in enumerate(messages)]


def _message(item: Json, where: str, trains: bool) -> Message:
    if item["role"] == "tool_call":
        item = {**item, "role": "assistant", "content": None, "tool_calls": item.get("content")}
    role = item["role"]
    _refuse_media(item, where)
    reasoning = next((as_text(item[key], f'"{key}" of {where}') for key in _REASONING_KEYS if item.get(key)), "")
    calls = as_objects(item.get("tool_calls"), f'"tool_calls" of {where}')
    trained = _trained(item, where, default=role == "assistant" and trains)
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
    tool_calls = tuple(_tool_call(call, where) for call in calls)
    message = Message(role, content, trained, reasoning, tool_calls, as_object(extras, where), shown)
    return _with_switches(message, [trained, *(_trained(call, where, trained) for call in calls)]) if calls else message


def _joined(answer: Message, calls: Message) -> Message:
    """ms-swift writes each call as a message of its own, and chat templates want them in the answer."""
    switches = [*_switches(answer), *_switches(calls)[1:]]
    return _with_switches(replace(answer, tool_calls=answer.tool_calls + calls.tool_calls), switches)


def _switches(message: Message) -> list[bool]:
    return [message.trained and part not in message.untrained_parts for part in range(len(message.tool_calls) + 1)]


def _with_switches(message: Message, switches: list[bool]) -> Message:
    if not message.content and not message.reasoning:
        switches[0] = switches[1]
    untrained_parts = frozenset(part for part, on in enumerate(switches) if not on and any(switches))
    return replace(message, trained=any(switches), untrained_parts=untrained_parts)


def _content(content: object, where: str) -> tuple[str, tuple[Media, ...]]:
    if not isinstance(content, list):
        return as_text(content, f'"content" of {where}'), ()
    texts, shown = [], []
    for part in content:
        if isinstance(part, dict) and (item := media_references.from_part(part, where)):
            texts.append(MARKS[item.kind])
            shown.append(item)
            continue
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text"):
            raise BadRowError(f"{where} has a part of type {quote(kind)}, which is not text, image or video.")
        text = part.get("text") if isinstance(part, dict) else part
        if text is None:
            raise BadRowError(f'{where} has a part with no text. Write parts as {{"type": "text", "text": "..."}}.')
        texts.append(as_text(text, f"a part of {where}"))
    return "".join(texts), tuple(shown)


def _trained(item: Json, where: str, default: bool) -> bool:
    """ms-swift's `loss` and `loss_scale` and OpenAI's `weight` all switch a message off."""
    switches = {
        key: _WORDS.get(str(item[key]).lower(), item[key]) for key in _SWITCH_KEYS if not is_missing(item.get(key))
    }
    for key, value in switches.items():
        if value not in (True, False):
            raise BadRowError(f'"{key}" of {where} is {quote(value)}. Use true or false, or 1 or 0.')
    return all(switches.values()) if switches else default


def _tool_call(call: Json, where: str) -> Json:
    """OpenAI's form, but with arguments as an object, which is what chat templates expect."""
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError(
            f'a tool call of {where} has no name. Write {{"function": {{"name": ..., "arguments": ...}}}}.'
        )
    given = next(filter(None, map(function.get, _ARGUMENT_KEYS)), None)
    arguments = as_object(given, f'"arguments" of a tool call of {where}')
    read = ("name", *_ARGUMENT_KEYS, *_SWITCH_KEYS)
    rest = {key: value for key, value in call.items() if key not in read and value is not None}
    return {"type": "function", **rest, "function": {"name": function["name"], "arguments": arguments}}


def _tool(tool: Json) -> Json:
    """A bare function gets OpenAI's wrapping."""
    if "function" in tool or "name" not in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _refuse_media(item: Json, where: str) -> None:
    for key, value in item.items():
        if value and key.lower() in _MEDIA_KEYS:
            raise BadRowError(f'{where} has "{key}". Make that a column of the row, or a part of "content".')
