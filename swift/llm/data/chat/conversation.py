"""Parses a row into a conversation. Whatever would change what is learned is kept or refused, never ignored."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from swift.llm.data import columns, media_references
from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.data.chat import layouts
from swift.llm.data.media_references import MARKS, Media
from swift.llm.data.values import Json, as_object, as_objects, as_text, is_missing, kind_of

__all__ = ["Conversation", "Json", "Message", "ParseOptions", "parse_conversation"]

MAX_WEIGHT = 1_000_000
Weight = float | None  # A weight of 0 trains nothing, and None leaves the weight to --loss_scale.

_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_LOSS_KEYS = ("loss", "weight", "loss_scale")
_INTERPRETED_KEYS = frozenset({"role", "content", "tool_calls", *_LOSS_KEYS, *_REASONING_KEYS})
_GROUNDING_TAGS = ("<ref-object>", "<bbox>")
_BOOLEANS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    trained: bool = False
    reasoning: str = ""
    tool_calls: tuple[Json, ...] = ()
    extras: Json = field(default_factory=dict)
    """These are keys such as `name` and `tool_call_id`, which only the chat template reads."""
    media: tuple[Media, ...] = ()  # These are the images and videos that the marks in `content` stand for.
    part_weights: tuple[Weight, ...] = ()
    """Where a trained answer states any, the weight of each part: of its text, and then of each tool call."""
    part_ends: tuple[int, ...] = ()
    """Once tool calls are written into `content`, these are the offsets at which all parts but the last end."""

    def first_parts(self) -> list["Message"]:
        """Returns the answer with no tool call, with one, and so on up to all but the last."""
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


def named_columns(row: object, renames: Mapping[str, str], pooled: bool = False) -> Json:
    if not isinstance(row, dict):
        raise BadRowError(f'the row is {kind_of(row)}, not an object such as {{"messages": [...]}}.')
    return columns.rename(row, renames, pooled)


def parse_conversation(
    row: object, default_system: str | None = None, options: ParseOptions | None = None
) -> Conversation:
    """Checks a decoded row. Its own system prompt, as a message or a column, wins over `default_system`."""
    options = options or ParseOptions()
    row = named_columns(row, options.columns)
    items = layouts.messages_of(row, options.needs_question, options.needs_answer)
    roles = [item["role"] for item in items]
    last_answer = max((index for index, role in enumerate(roles) if role in ("assistant", "tool_call")), default=0)
    last_question = max((index for index, role in enumerate(roles[:last_answer]) if role == "user"), default=0)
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
    unused = tuple(layouts.unused_columns(row))
    return Conversation(tuple(messages), tuple(map(_tool, tools)), variables, is_plain_text, unused)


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
    prompts = {index: message for index, message in enumerate(messages) if message.role != "assistant"}
    first = next((index for index, message in prompts.items() if message.role == "user"), None)
    for kind, items in reversed(given.items()):
        # As in ms-swift, media that have no tags at all open the first user message.
        untagged = not any(f"<{kind}>" in m.content or Media(kind) in m.media for m in prompts.values())
        if untagged and first is not None:
            prompts[first] = replace(prompts[first], content=f"<{kind}>" * len(items) + prompts[first].content)
    placed = media_references.place([(message.content, message.media) for message in prompts.values()], given)
    for index, (content, media) in zip(list(prompts), placed, strict=True):
        prompts[index] = replace(prompts[index], content=content, media=media)
    return [prompts.get(index, message) for index, message in enumerate(messages)]


def _message(item: Json, where: str, trains: bool) -> Message:
    if item["role"] == "tool_call":
        item = {**item, "role": "assistant", "content": None, "tool_calls": item.get("content")}
    role = item["role"]
    if key := next((key for key, value in item.items() if value and key.lower() in _MEDIA_KEYS), None):
        raise BadRowError(f'{where} has "{key}". Make that a column of the row, or a part of "content".')
    reasoning = next((as_text(item[key], f'"{key}" of {where}') for key in _REASONING_KEYS if item.get(key)), "")
    calls = as_objects(item.get("tool_calls"), f'"tool_calls" of {where}')
    weight = _weight(item, where, default=None if role == "assistant" and trains else 0)
    if role != "assistant" and (reasoning or calls or weight != 0):
        raise BadRowError(
            f"{where} is a {role} message, and only an assistant's can have reasoning, tool calls or a loss. "
            "Remove that key, or change the role."
        )
    if item.get("content") is None and not calls and not reasoning:
        raise BadRowError(f'{where} has no "content". Give it its text.')
    extras = {key: value for key, value in item.items() if key not in _INTERPRETED_KEYS and value is not None}
    content, media = _content(item.get("content"), where)
    if media and role == "assistant":
        raise BadRowError(f"{where} is an answer with a part of type {media[0].kind!r}. Answers can hold only text.")
    tool_calls = tuple(_tool_call(call, where) for call in calls)
    message = Message(role, content, False, reasoning, tool_calls, as_object(extras, where), media)
    return _with_weights(message, [weight, *(_weight(call, where, weight) for call in calls)])


def _joined(answer: Message, calls: Message) -> Message:
    """ms-swift writes each tool call as a message of its own, but chat templates expect them in the answer."""
    weights = [*_weights(answer), *_weights(calls)[1:]]
    return _with_weights(replace(answer, tool_calls=answer.tool_calls + calls.tool_calls), weights)


def _weights(message: Message) -> list[Weight]:
    return [*message.part_weights] or [None if message.trained else 0] * (len(message.tool_calls) + 1)


def _with_weights(message: Message, weights: list[Weight]) -> Message:
    if {*weights} == {0}:
        return replace(message, trained=False, part_weights=()) if message.trained else message
    if message.tool_calls and not message.content and not message.reasoning and weights[0] != weights[1]:
        return _with_weights(message, [weights[1], *weights[1:]])
    return replace(message, trained=True, part_weights=() if {*weights} == {None} else tuple(weights))


def _content(content: object, where: str) -> tuple[str, tuple[Media, ...]]:
    if not isinstance(content, list):
        return as_text(content, f'"content" of {where}'), ()
    texts, media = [], []
    for part in content:
        if isinstance(part, dict) and (item := media_references.from_part(part, where)):
            texts.append(MARKS[item.kind])
            media.append(item)
            continue
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text"):
            raise BadRowError(f"{where} has a part of type {quote(kind)}, which is not text, image or video.")
        text = part.get("text") if isinstance(part, dict) else part
        if text is None:
            raise BadRowError(f'{where} has a part with no text. Write parts as {{"type": "text", "text": "..."}}.')
        texts.append(as_text(text, f"a part of {where}"))
    return "".join(texts), tuple(media)


def _weight(item: Json, where: str, default: Weight) -> Weight:
    """ms-swift's `loss` and `loss_scale`, and OpenAI's `weight`, all turn a message's loss on or off."""
    given = {key: _number(item[key], key, where) for key in _LOSS_KEYS if not is_missing(item.get(key))}
    if not given or not all(given.values()):
        return 0 if given else default
    # OpenAI's weight of 1 only says that the message is trained.
    return given.get("loss_scale") or (given["weight"] if given.get("weight", 1) != 1 else default or None)


def _number(value: object, key: str, where: str) -> float:
    with suppress(ValueError):
        number = float(_BOOLEANS.get(text := str(value).lower(), text))
        if number in (0, 1) or (key != "loss" and 0 < number <= MAX_WEIGHT):
            return number
    advice = f"a number from 0 to {MAX_WEIGHT:,}"
    advice = 'true or false, or 1 or 0. A weight goes in "loss_scale"' if key == "loss" else advice
    raise BadRowError(f'"{key}" of {where} is {quote(value)}. Use {advice}.')


def _tool_call(call: Json, where: str) -> Json:
    """Returns OpenAI's form, but with the arguments as an object, as chat templates expect."""
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError(f'a tool call of {where} has no name. Write {{"name": ..., "arguments": ...}}.')
    given = next(filter(None, map(function.get, _ARGUMENT_KEYS)), None)
    arguments = as_object(given, f'"arguments" of a tool call of {where}')
    read = ("name", *_ARGUMENT_KEYS, *_LOSS_KEYS)
    rest = {key: value for key, value in call.items() if key not in read and value is not None}
    return {"type": "function", **rest, "function": {"name": function["name"], "arguments": arguments}}


def _tool(tool: Json) -> Json:
    """Wraps a bare function in OpenAI's form."""
    if "function" in tool or "name" not in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}
