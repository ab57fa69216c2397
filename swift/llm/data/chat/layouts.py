"""Converts each data set layout (ShareGPT, Alpaca, TRL, Anthropic and others) to OpenAI's list of messages."""

import json
from collections.abc import Iterator
from typing import Any

from swift.llm.data import columns
from swift.llm.data.bad_rows import UNKNOWN_COLUMNS, BadRowError, quote
from swift.llm.data.values import Json, as_list, as_objects, as_text, is_missing

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), "tool_call"),
    **dict.fromkeys(("tool", "tool_response", "function", "function_response", "observation", "observations"), "tool"),
}
_GENERIC = ("text", "content")
_KEYS = {"from": "role", "value": "content"}
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("human", "gpt"), ("query", "response"), ("input", "output"))


def first_of(row: Json, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if not is_missing(row.get(name))), None)


def is_plain_text(row: Json) -> bool:
    """Tells whether the row is a document for pre-training rather than a chat."""
    asks = any(name in row for name in (*columns.QUERY, "history")) or first_of(row, columns.CHAT)
    return not asks and _answer_column(row) in _GENERIC


def unused_columns(row: Json) -> list[str]:
    """Returns the columns that look like part of the question but are not read."""
    query = first_of(row, columns.QUERY)
    if first_of(row, columns.CHAT):
        return [] if is_missing(row.get("history")) else ["history"]
    read = (query, "input") if query == "instruction" else (query,)
    others = (name for name in (*columns.QUERY, "context") if name not in read and not is_missing(row.get(name)))
    return [name for name in others if query and row[name] != row[query]]


def _answer_column(row: Json) -> str | None:
    """A generic column such as `text` never stands in for an answer column that is empty."""
    clear = tuple(name for name in columns.RESPONSE if name not in _GENERIC)
    return first_of(row, clear if row.keys() & {*clear} else _GENERIC)


def messages_of(row: Json, needs_question: bool = True, needs_answer: bool = True) -> list[Json]:
    """A message's role is `system`, `user`, `assistant`, `tool`, or ms-swift's `tool_call`."""
    if chat := first_of(row, columns.CHAT):
        items = enumerate(as_objects(row[chat], f'"{chat}"'), start=1)
        return [message for number, item in items for message in _from_item(item, f"message {number}")]
    query, response = first_of(row, columns.QUERY), _answer_column(row)
    if query is None and not needs_answer and (query := first_of(row, _GENERIC)) == response:
        response = None
    if query and _are_messages(row[query]):  # TRL keeps lists of messages in `prompt` and `completion`.
        turns = [*row[query], *(row[response] if response and _are_messages(row[response]) else [])]
        if response and isinstance(row[response], str):
            turns.append({"role": "assistant", "content": row[response]})
        return messages_of({"messages": turns})
    lacks_question = query is None and not row.keys() & {"image", "images", "video", "videos"} and needs_question
    for lacks, names, what in (
        (needs_answer and response is None, (*columns.CHAT, *columns.RESPONSE), "answer"),
        (lacks_question and not is_plain_text(row), columns.QUERY, "question"),
    ):
        if lacks and (empty := next((name for name in names if name in row), None)):
            raise BadRowError(f'the {what} in "{empty}" is empty. Fill it in, or remove the row.')
        if lacks:
            raise BadRowError(f"the row has no {what}. {columns.found_and_expected(list(row))}", UNKNOWN_COLUMNS)
    messages = [message for turn in as_list(row.get("history"), '"history"') for message in _from_history(turn)]
    if query or (needs_question and not is_plain_text(row)):
        messages.append({"role": "user", "content": _question(row, query)})
    return messages + ([{"role": "assistant", "content": _answer(row, response)}] if response else [])


def _question(row: Json, query: str | None) -> str:
    names = ("instruction", "input") if query == "instruction" else (query or "",)
    return "\n".join(filter(None, (as_text(row.get(name), f'"{name}"') for name in names)))


def _answer(row: Json, name: str) -> str:
    """Takes the first where there are several correct answers."""
    value = row[name]
    return as_text(value[0] if isinstance(value, list) and name in ("answers", "targets") else value, f'"{name}"')


def _from_history(turn: object) -> Iterator[Json]:
    if isinstance(turn, dict):
        yield from _from_item(turn, 'a turn of "history"')
    elif isinstance(turn, list) and len(turn) == 2:
        yield from ({"role": role, "content": text} for role, text in zip(("user", "assistant"), turn, strict=True))
    else:
        raise BadRowError(f'"history" holds {quote(turn)}. It must be a list of [question, answer] pairs.')


def _from_item(given: Json, where: str) -> Iterator[Json]:
    item = given
    if "role" not in item or "content" not in item or not all(key.islower() for key in item):
        item = {_KEYS.get(name := columns.plain(key), name): value for key, value in given.items() if value is not None}
    if "role" not in item:
        pair = next((pair for pair in _PAIRS if item.keys() >= {*pair}), None)
        if pair is None:
            raise BadRowError(f'{where} has the keys {quote(list(given))}. It needs "role" and "content".')
        yield from [{"role": "system", "content": item["system"]}] if item.get("system") else []
        yield from _from_history([item[key] for key in pair])
        return
    if (role := _ROLES.get(columns.plain(str(item["role"])))) is None:
        raise BadRowError(f"{where} has the unknown role {quote(item['role'])}. Use system, user, assistant or tool.")
    yield from _without_blocks({**item, "role": role})


def _without_blocks(message: dict[str, Any]) -> Iterator[Json]:
    """Anthropic's form keeps reasoning, tool calls and their results among the parts of the content."""
    content = message.get("content")
    if call := message.pop("function_call", None):
        message["tool_calls"] = [call]
    if message["role"] == "tool" and isinstance(content, dict | list | None) and not _are_parts(content):
        message["content"] = "" if content is None else json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list) and _are_parts(content) and message["role"] != "tool_call":
        message["content"] = rest = []
        for part in content:
            match part["type"]:
                case "thinking":
                    earlier = as_text(message.get("reasoning_content"), "the reasoning")
                    message["reasoning_content"] = earlier + as_text(part.get("thinking"), "the reasoning")
                case "tool_use":
                    call = {"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")}
                    message["tool_calls"] = [*as_objects(message.get("tool_calls"), '"tool_calls"'), call]
                case "tool_result":
                    yield {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content", "")}
                case _:
                    rest.append(part)
        if not rest and message["role"] != "assistant":
            return
    yield message


def _are_messages(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)


def _are_parts(content: object) -> bool:
    known = ("text", "image", "video", "input_", "output_", "thinking", "tool_")
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(isinstance(part, dict) and str(part.get("type")).startswith(known) for part in parts)
