"""Reads preference rows in the layouts of ms-swift, TRL and LLaMA-Factory."""

import math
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
_SIDE_COLUMNS = ("images", "videos", "tools")
_TEXT_COLUMNS = {*columns.CHAT, *columns.QUERY, *columns.RESPONSE, "history"}
_LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable", "chosen"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "bad", "undesirable", "rejected"), False),
}


def read_pair(row: Json, parse: Parse) -> tuple[Conversation, Conversation]:
    """Returns the chosen and the rejected conversation."""
    row = _with_listed_answers({columns.plain(name): value for name, value in row.items()})
    own = {name: row[f"rejected_{name}"] for name in _SIDE_COLUMNS if not is_missing(row.get(f"rejected_{name}"))}
    chosen, rejected = layouts.first_of(row, _CHOSEN), layouts.first_of(row, _REJECTED)
    if is_whole := not is_missing(row.get("rejected_messages")):
        if chosen:
            row = _with_messages(row, _messages(row[chosen], chosen))
        # As in ms-swift, whole messages inherit neither media nor tools.
        rest = {name: value for name, value in row.items() if name.removesuffix("s") + "s" not in _SIDE_COLUMNS}
        sides = parse(row), parse(_with_messages(rest | own, _messages(row["rejected_messages"], "rejected_messages")))
    elif chosen and rejected:
        sides = _from_two_columns(row, row[chosen], row[rejected], own, parse)
    elif rejected and row.keys() & {*columns.CHAT, *columns.RESPONSE} and not row.keys() & {*_CHOSEN}:
        messages = layouts.messages_of(row)
        sides = parse(row), parse(_with_messages(row | own, _answered(messages, _messages(row[rejected], rejected))))
    elif own.keys() & {"images", "videos"} and not chosen:
        sides = parse(row), parse({**row, **own})
    else:
        raise _lacking_side(row, "chosen" if rejected else "rejected")
    for name, side in zip(("chosen", "rejected"), sides, strict=True):
        last = side.messages[-1]
        if last.role == "user" or not (last.content.strip() or last.reasoning or last.tool_calls):
            raise BadRowError(f"the {name} side {'does not end in an answer' if is_whole else 'has no answer'}.")
    if sides[0] == sides[1]:
        raise BadRowError("the chosen and the rejected side are equal, so there is nothing to prefer. Remove the row.")
    return sides


def read_answer(row: Json, parse: Parse) -> Conversation:
    """Reads one conversation, whose prompt and answer may be messages in a table's cells."""
    return parse({name: _decoded(value) if name in _TEXT_COLUMNS else value for name, value in row.items()})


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


def _from_two_columns(
    row: Json, chosen: object, rejected: object, own: Json, parse: Parse
) -> tuple[Conversation, Conversation]:
    first, second = _messages(chosen, "chosen"), _messages(rejected, "rejected")
    if all(any(message["role"] == "user" for message in side) for side in (first, second)) and (
        first[0] == second[0] or not layouts.first_of(row, columns.QUERY)
    ):
        # Each side repeats the prompt. As in TRL, all that follows their common part is trained.
        shared = shared_length(first, second)
        first, second = ([*side[:shared], *map(_trained, side[shared:])] for side in (first, second))
    elif layouts.first_of(row, (*columns.CHAT, *columns.QUERY, "image", "images", "video", "videos")):
        asked = {name: value for name, value in row.items() if name not in columns.RESPONSE}
        if name := layouts.first_of(row, columns.QUERY):
            asked[name] = _decoded(row[name])
        prompt = layouts.messages_of(asked, needs_answer=False)
        first, second = _answered(prompt, first, replacing=False), _answered(prompt, second, replacing=False)
    elif isinstance(chosen, str) and isinstance(rejected, str):
        return _from_two_texts(chosen, rejected, parse)
    else:
        raise BadRowError('the pair has no prompt. Add "prompt", or begin both sides with the user\'s message.')
    return parse(_with_messages(row, first)), parse(_with_messages({**row, **own}, second))


def _from_two_texts(chosen: str, rejected: str, parse: Parse) -> tuple[Conversation, Conversation]:
    """Two whole texts are trained as raw text. Their prompt is what they share, up to the start of a word."""
    shared = chosen[: shared_length(chosen, rejected)]
    if not (prompt := shared[: max(0, shared.rfind(" "), shared.rfind("\n"))] or shared).strip():
        raise BadRowError('the pair has no "prompt", and its two texts do not begin alike. Add the prompt.')
    first, second = (parse({"query": prompt, "response": text[len(prompt) :]}) for text in (chosen, rejected))
    return _as_raw_text(first), _as_raw_text(second)


def _as_raw_text(conversation: Conversation) -> Conversation:
    return replace(conversation, messages=conversation.messages[-2:], is_plain_text=True)


def _answered(messages: list[Json], answer: list[Json], replacing: bool = True) -> list[Json]:
    """Puts the answer behind the last user message, or unless `replacing`, behind a tool's result that ends them."""
    ends = ("user",) if replacing else ("user", "tool")
    last = max((index for index, message in enumerate(messages) if message["role"] in ends), default=-1)
    return [*messages[: last + 1], *answer]


def _decoded(value: object) -> object:
    """A table keeps messages as JSON text. An answer that is JSON of anything else stays text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRowError):
            items = as_objects(decode_nested(value, "it"), "it")
            if items and all({"role", "content"} <= {*item} or {"from", "value"} <= {*item} for item in items):
                return list(items)
    return value


def _messages(value: object, name: str) -> list[Json]:
    value = _decoded(value)
    if isinstance(value, list | dict):
        return layouts.messages_of({"messages": list(as_objects(value, f'"{name}"'))})
    return [{"role": "assistant", "content": as_text(value, f'"{name}"')}]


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
