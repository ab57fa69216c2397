"""Lists the names that a data set's columns may have. Among the names for one thing, the earliest wins."""

from collections.abc import Collection, Mapping, Set

from swift.llm.data.bad_rows import quote

Renames = Mapping[str, str]  # This is the value of --columns.

CHAT = ("messages", "conversations", "conversation")
SYSTEM = ("system", "system_prompt")
QUERY = ("query", "instruction", "prompt", "question", "problem", "input")
RESPONSE = (
    *("response", "output", "completion", "solution", "answer", "answers", "answer_key", "target", "targets"),
    *("text", "content"),
)
_OTHERS = ("history", "tools", "functions", "chat_template_kwargs", "image", "images", "video", "videos")
_PAIR = ("chosen", "rejected", "rejected_response", "rejected_messages")
FIRST_TEXT = (
    "anchor",
    *QUERY,
    "sentence1",
    "sentence_a",
    "text1",
    "text_a",
    "question1",
    "premise",
    "text",
    "sentence",
)
SECOND_TEXT = (
    *("positive_messages", "positive", "positives", "pos", "sentence2", "sentence_b", "text2", "text_b", "text_pair"),
    *("question2", "hypothesis", "document", "passage", "response", "answer"),
)
SCORE = ("label", "labels", "score", "similarity_score", "similarity", "relevance", "is_duplicate")
LABEL = (*SCORE[:2], "class", "category", "target", *SCORE[2:])
TEXT = (*CHAT, *SYSTEM, *QUERY, *RESPONSE)
_KNOWN = frozenset((*TEXT, *_OTHERS))
# Alpaca's instruction and input complement each other, so neither displaces the other.
_ALPACA = {"instruction", "input"}
_Rivals = tuple[tuple[Collection[str], Collection[str]], ...]
_RIVALS: _Rivals = (CHAT, CHAT), (SYSTEM, SYSTEM), (RESPONSE, RESPONSE + CHAT), ({*QUERY} - _ALPACA, QUERY)
_POOLED_RIVALS: _Rivals = (
    ({*CHAT, *FIRST_TEXT} - _ALPACA, CHAT + FIRST_TEXT),
    (SYSTEM, SYSTEM),
    (SECOND_TEXT, SECOND_TEXT),
    (LABEL, LABEL),
)


def plain(name: str) -> str:
    return "_".join(name.lstrip("\ufeff").lower().split())


def canonical(name: str, renames: Renames) -> str:
    """Returns the plain name that the column has once `--columns` is applied."""
    name = plain(name)
    return next((plain(new) for old, new in renames.items() if plain(old) == name), name)


def is_known(name: str) -> bool:
    return plain(name) in _KNOWN or plain(name) in _PAIR


def of_a_pooled_row(names: Set[str]) -> set[str]:
    """Those of a header's names that make a row of a classifier, an embedding model or a reranker, if they do."""
    texts, others = names & {*FIRST_TEXT, *CHAT}, names & {*SECOND_TEXT, *LABEL} - {*RESPONSE}
    return {*texts, *others} if texts and others else set()


def make_a_row(names: Set[str]) -> bool:
    """Tells whether these columns are enough for a training example."""
    return bool(names & {*CHAT, "text", "rejected"} or (names & {*QUERY} and names & {*RESPONSE}))


def rename(row: Mapping[str, object], renames: Renames, pooled: bool = False) -> dict[str, object]:
    """Gives known columns their plain names. A renamed column displaces the other names for the same thing."""
    targets = {plain(old): plain(new) for old, new in renames.items()}
    renamed = {targets[plain(name)]: value for name, value in row.items() if plain(name) in targets}
    displaced = {*renamed}
    rivals = _POOLED_RIVALS if pooled else _RIVALS
    displaced.update(name for names, others in rivals if renamed.keys() & names for name in others)
    kept = [name for name in row if plain(name) not in targets and plain(name) not in displaced]
    return {plain(name) if plain(name) in _KNOWN else name: row[name] for name in kept} | renamed


def found_and_expected(names: list[str]) -> str:
    found = ", ".join(map(quote, names[:12])) + (", ..." if len(names) > 12 else "")
    return (
        f"Columns found: {found or 'none'}. Expected: messages, or conversations, or instruction, input and output, "
        'or query and response. To rename one: --columns \'{"yours": "query"}\'.'
    )
