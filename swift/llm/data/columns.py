"""The names that columns go by. Among the names for one thing, the earlier wins."""

from collections.abc import Mapping, Set

from swift.llm.data.bad_rows import UNKNOWN_COLUMNS, BadRowError, quote

CHAT = ("messages", "conversations", "conversation")
SYSTEM = ("system", "system_prompt")
QUERY = ("query", "instruction", "prompt", "question", "problem", "input")
RESPONSE = (
    *("response", "output", "completion", "solution", "answer", "answers", "answer_key", "target", "targets"),
    *("text", "content"),
)
_OTHERS = ("history", "tools", "functions", "chat_template_kwargs", "image", "images", "video", "videos")
_KNOWN = frozenset((*CHAT, *SYSTEM, *QUERY, *RESPONSE, *_OTHERS))


def plain(name: str) -> str:
    return "_".join(name.lstrip("\ufeff").lower().split())


def meant(name: str, renames: Mapping[str, str]) -> str:
    """The name after `--columns`."""
    name = plain(name)
    return next((plain(new) for old, new in renames.items() if plain(old) == name), name)


def is_known(name: str) -> bool:
    return plain(name) in _KNOWN


def make_a_row(names: Set[str]) -> bool:
    return bool(names & {*CHAT, "text"} or (names & {*QUERY} and names & {*RESPONSE}))


def rename(row: Mapping[str, object], renames: Mapping[str, str]) -> dict[str, object]:
    """Known columns get their plain names. One that was renamed displaces the other names for the same thing."""
    targets = {plain(old): plain(new) for old, new in renames.items()}
    renamed = {targets[plain(name)]: value for name, value in row.items() if plain(name) in targets}
    displaced = {*renamed}
    for names in (CHAT, SYSTEM, RESPONSE, *([QUERY] if renamed.keys() & {*QUERY} - {"instruction", "input"} else [])):
        displaced |= {*names} if renamed.keys() & {*names} else set()
    if renamed.keys() & {*RESPONSE} and not renamed.keys() & {*CHAT}:
        displaced |= {*CHAT}
    kept = {
        plain(name) if is_known(name) else name: value
        for name, value in row.items()
        if plain(name) not in targets and plain(name) not in displaced
    }
    return kept | renamed


def unknown_layout(row: Mapping[str, object], lacking: str) -> BadRowError:
    return BadRowError(f"the row has no {lacking}. {found_and_expected(list(row))}", UNKNOWN_COLUMNS)


def found_and_expected(names: list[str]) -> str:
    found = ", ".join(map(quote, names[:12])) + ", ..." * (len(names) > 12)
    return (
        f"Columns found: {found or 'none'}. Expected: messages, or conversations, or instruction, input and output, "
        'or query and response. To rename one: --columns \'{"yours": "query"}\'.'
    )
