"""Reads preference rows in the layouts of ms-swift, TRL and LLaMA-Factory."""

import math
import re
from contextlib import suppress
from dataclasses import replace

from swift.llm.data import columns
from swift.llm.data.bad_rows import UNKNOWN_COLUMNS, BadRowError, quote
from swift.llm.data.chat import layouts
from swift.llm.data.chat.conversation import Conversation
from swift.llm.data.chat.probes import shared_length
from swift.llm.data.store.examples import Parse
from swift.llm.data.values import Json, as_objects, as_text, decode_nested, is_missing

_CHOSEN = ("chosen", "chosen_response", "chosen_messages")
_REJECTED = ("rejected_response", "rejected")
_COMPLETION = ("response", "output", "completion")
_MEDIA = ("image", "images", "video", "videos")
_SIDE_COLUMNS = (*_MEDIA, "tools")
_TEXT_COLUMNS = {*columns.CHAT, *columns.QUERY, *columns.RESPONSE, "history"}
_MESSAGE_COLUMNS = {*_TEXT_COLUMNS, *_CHOSEN, *_REJECTED}
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|assistant|human|gpt)["']""")
_LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable", "chosen"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "bad", "undesirable", "rejected"), False),
}


def read_pair(row: Json, parse: Parse) -> tuple[Conversation, Conversation]:
    """Returns the chosen and the rejected conversation."""
    row = _with_listed_answers(_with_decoded_cells(row))
    chosen, rejected = layouts.first_of(row, _CHOSEN), layouts.first_of(row, _REJECTED)
    if whole := as_objects(row.get("rejected_messages"), '"rejected_messages"'):
        first = _with_messages(row, _answered(_prompt(row), _messages(row[chosen], chosen))) if chosen else row
        # As in ms-swift, whole messages inherit neither media nor tools.
        rest = {name: value for name, value in row.items() if name not in _SIDE_COLUMNS}
        sides = parse(first), parse(_with_messages(_for_rejected(rest), list(whole)))
    elif chosen and rejected:
        sides = _from_two_columns(row, row[chosen], row[rejected], parse)
    elif rejected and row.keys() & {*columns.CHAT, *columns.RESPONSE} and not row.keys() & {*_CHOSEN}:
        prompt = _up_to(layouts.messages_of(row), "user")
        second = _answered(prompt, _messages(row[rejected], rejected))
        sides = parse(row), parse(_with_messages(_for_rejected(row), second))
    elif layouts.first_of(row, tuple(f"rejected_{name}" for name in _MEDIA)) and not chosen:
        sides = parse(row), parse(_for_rejected(row))
    else:
        raise _lacking_side(row, "chosen" if rejected else "rejected")
    for name, side in zip(("chosen", "rejected"), sides, strict=True):
        if not _ends_in_an_answer(side):
            raise BadRowError(f"the {name} side {'does not end in an answer' if whole else 'has no answer'}.")
        if not _asks(side) and any(map(_asks, sides)):
            raise BadRowError(f"the {name} side has no prompt, and the other has one. Give both the whole chat.")
    if sides[0] == replace(sides[1], unused_columns=sides[0].unused_columns):
        raise BadRowError("the chosen and the rejected side are equal, so there is nothing to prefer. Remove the row.")
    return _with_unused_columns(sides[0], row), sides[1]


def read_answer(row: Json, parse: Parse) -> Conversation:
    """Reads one conversation, whose prompt and answer may be messages in a table's cells."""
    row = joined = _with_decoded_cells(row)
    if (name := layouts.first_of(row, _COMPLETION)) and (prompt := _prompt(row)):
        is_answered = layouts.first_of(row, columns.CHAT) and layouts.messages_of(row) != prompt
        joined = row if is_answered else _with_messages(row, _answered(prompt, _messages(row[name], name)))
    if not _ends_in_an_answer(conversation := parse(joined)):
        raise BadRowError("the chat does not end in an answer, so its label is about nothing. Add the answer.")
    return _with_unused_columns(conversation, row)


def read_label(row: Json) -> bool:
    """Whether the row's answer is desirable."""
    if is_missing(value := column(row, "label", "kto_tag")):
        is_pair = layouts.first_of(row, (*_REJECTED, "rejected_messages"))
        advice = "It is a pair: use --rlhf_type dpo, or make it two rows." if is_pair else "Add true or false."
        raise BadRowError(f'the row has no "label". {advice}', UNKNOWN_COLUMNS)
    if (label := _LABELS.get(str(value).strip().lower())) is None:
        raise BadRowError(f'"label" is {quote(value)}. Use true or false, or 1 or 0.')
    return label


def read_margin(row: Json) -> float:
    if is_missing(value := column(row, "margin")):
        return 0.0
    with suppress(ValueError):
        if math.isfinite(margin := float(str(value))):
            return margin
    raise BadRowError(f'"margin" is {quote(value)}. It must be a number.')


def column(row: Json, *names: str) -> object:
    return next((value for name, value in row.items() if columns.plain(name) in names and not is_missing(value)), None)


def _with_listed_answers(row: Json) -> dict[str, object]:
    """LLaMA-Factory's older layout has `"output": [chosen, rejected]`."""
    answers = row.get("output")
    if isinstance(answers, str) and answers.startswith("[") and not row.keys() & {*_REJECTED, "rejected_messages"}:
        with suppress(BadRowError):
            answers = decode_nested(answers, '"output"')
    if isinstance(answers, list) and len(answers) == 2 and all(isinstance(answer, str) for answer in answers):
        return {**row, "output": None, "chosen": answers[0], "rejected": answers[1]}
    return dict(row)


def _with_decoded_cells(row: Json) -> Json:
    """A table keeps lists as text, in which `[]` is an empty list of media, but may be a whole answer."""
    cells = {columns.plain(name): value for name, value in row.items()}
    decoded = {name: _decoded(cells[name], name) for name in cells.keys() & _MESSAGE_COLUMNS}
    lists = [f"rejected_{name}" for name in (*_SIDE_COLUMNS, "messages")]
    if any(decoded[name] is not cells[name] for name in decoded.keys() & {*_CHOSEN, *_REJECTED}):
        lists += [*_CHOSEN, *_REJECTED]  # One side is a list in a cell, so the other is too.
    return cells | decoded | {name: None for name in lists if cells.get(name) == "[]"}


def _decoded(value: object, name: str) -> object:
    """An answer that is JSON of anything but messages stays text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        items = as_objects(value, f'"{name}"')
    except BadRowError:
        if _NAMES_A_ROLE.search(value):
            raise
        return value
    return list(items) if items and all(any(keys <= {*item} for keys in _MESSAGE_KEYS) for item in items) else value


def _for_rejected(row: Json) -> Json:
    """The row with `rejected_images` in place of `image` and `images`, and so on."""
    own = {name: value for name in _SIDE_COLUMNS if not is_missing(value := row.get(f"rejected_{name}"))}
    kinds = {name.removesuffix("s") for name in own}
    return {name: value for name, value in row.items() if name.removesuffix("s") not in kinds} | own


def _from_two_columns(row: Json, chosen: object, rejected: object, parse: Parse) -> tuple[Conversation, Conversation]:
    prompt = _prompt(row)
    first, second = (_answered(prompt, _messages(*side)) for side in ((chosen, "chosen"), (rejected, "rejected")))
    if not any(message["role"] == "user" for message in (*first, *second)):
        if empty := next((name for name in (*columns.CHAT, *columns.QUERY) if name in row), None):
            raise BadRowError(f'the question in "{empty}" is empty. Fill it in, or remove the row.')
        if isinstance(chosen, str) and isinstance(rejected, str):
            return _from_two_texts(row, chosen, rejected, parse)
        raise BadRowError('the pair has no prompt. Add "prompt", or begin both sides with the user\'s message.')
    # As in TRL, all that follows the common part is trained.
    shared = shared_length(first, second)
    first, second = ([*side[:shared], *map(_trained, side[shared:])] for side in (first, second))
    return parse(_with_messages(row, first)), parse(_with_messages(_for_rejected(row), second))


def _from_two_texts(row: Json, chosen: str, rejected: str, parse: Parse) -> tuple[Conversation, Conversation]:
    """Two whole texts are trained as raw text. Their prompt is what they share, up to the start of a word."""
    shared = chosen[: shared_length(chosen, rejected)]
    prompt = shared[: max(0, shared.rfind(" "), shared.rfind("\n"))]
    if not (prompt := prompt or ("" if shared.isascii() else shared)).strip():  # Some scripts have no spaces.
        found = ", ".join(map(quote, list(row)[:12]))
        raise BadRowError(
            f'the pair has no "prompt", and its two texts do not begin alike. Columns found: {found}. Add the prompt, '
            """or rename a column: --columns '{"yours": "prompt"}'."""
        )
    # Any other text may be the prompt under a name that is not known.
    others = [name for name, value in row.items() if isinstance(value, str) and " " in value.strip()]
    unused = tuple(name for name in others if name not in (*_CHOSEN, *_REJECTED))
    first, second = (
        replace(side, messages=side.messages[-2:], is_plain_text=True, unused_columns=unused)
        for side in (parse({"query": prompt, "response": text[len(prompt) :]}) for text in (chosen, rejected))
    )
    return first, second


def _prompt(row: Json) -> list[Json]:
    """The messages that the row has apart from its answers, if any."""
    if layouts.first_of(row, columns.CHAT):
        return _up_to(layouts.messages_of(row), "system", "user", "tool")
    if not layouts.first_of(row, (*columns.QUERY, *_MEDIA)):
        return []
    asked = {name: value for name, value in row.items() if name not in columns.RESPONSE}
    return layouts.messages_of(asked, needs_answer=False)


def _answered(prompt: list[Json], side: list[Json]) -> list[Json]:
    """Joins a prompt and a side, which may be a whole chat that repeats it."""
    if side[0]["role"] not in ("system", "user"):
        if prompt and prompt[-1]["role"] == "assistant":
            begun = quote(prompt[-1].get("content"))
            raise BadRowError(
                f"the prompt ends in an assistant's message, {begun}. Move it to the start of each answer."
            )
        return [*prompt, *side]
    questions = [message.get("content") for message in prompt if message["role"] == "user"]
    repeats = any(message["role"] == "user" and message.get("content") in questions for message in side)
    if not repeats and prompt and prompt[-1]["role"] != "user" and side[0]["role"] == "user":
        return [*prompt, *side]
    return side if side[0]["role"] == "system" else [*(one for one in prompt[:1] if one["role"] == "system"), *side]


def _up_to(messages: list[Json], *roles: str) -> list[Json]:
    return messages[: max((end for end, message in enumerate(messages, 1) if message["role"] in roles), default=0)]


def _messages(value: object, name: str) -> list[Json]:
    if isinstance(value, list | dict):
        return layouts.messages_of({"messages": list(as_objects(value, f'"{name}"'))})
    return [{"role": "assistant", "content": as_text(value, f'"{name}"')}]


def _asks(side: Conversation) -> bool:
    return any(message.role == "user" for message in side.messages)


def _ends_in_an_answer(side: Conversation) -> bool:
    last = side.messages[-1]
    return last.role != "user" and bool(last.content.strip() or last.reasoning or last.tool_calls)


def _with_unused_columns(side: Conversation, row: Json) -> Conversation:
    return replace(side, unused_columns=side.unused_columns or tuple(layouts.unused_columns(row)))


def _trained(message: Json) -> Json:
    return {"loss": True, **message} if message["role"] in ("assistant", "tool_call") else message


def _with_messages(row: Json, messages: list[Json]) -> Json:
    return {name: value for name, value in row.items() if name not in _TEXT_COLUMNS} | {"messages": messages}


def _lacking_side(row: Json, side: str) -> BadRowError:
    names = _CHOSEN if side == "chosen" else (*_REJECTED, "rejected_messages")
    if empty := next((name for name in names if name in row), None):
        return BadRowError(f'the {side} side in "{empty}" is empty. Fill it in, or remove the row.')
    advice = " Rows with a label are for --rlhf_type kto." if column(row, "label", "kto_tag") is not None else ""
    return BadRowError(
        f"the row has no {side} side. Columns found: {', '.join(map(quote, list(row)[:12]))}. Expected: messages and "
        f"rejected_response, or prompt, chosen and rejected.{advice}",
        UNKNOWN_COLUMNS,
    )
