"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from swift.llm.data.chat.conversation import Json
from swift.llm.infer.parsing.calls import ANY

TEXT = "/(?s:.*)/"
MOST_UNORDERED = 64
# llguidance lets its own white space repeat for ever, so only these separators have any.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forcing would spell out all the text that a schema fixes, however long, in one step of the engine.
_HEADER = '%llguidance {"no_forcing": true}'
_WORD = "/[A-Za-z0-9_.:-]{1,64}/"


class MarkerTokens:
    """The tokens of a vocabulary that are markup. A grammar names them by id, since text cannot match them."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self._any = re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True))) or '(?!)'})")

    def split(self, markup: str) -> list[str]:
        """Returns text and tokens in turn, with text at both ends."""
        return self._any.split(markup)


class Lark:
    """Each method returns an expression, and defines whatever that refers to."""

    def __init__(self, markers: MarkerTokens) -> None:
        self._markers = markers
        self._names: dict[str, str] = {}
        self._parametric: list[str] = []

    def source(self, start: str) -> str:
        definitions = (f"{name}: {body}" for body, name in self._names.items())
        return "\n".join([_HEADER, f"start: {start}", *definitions, *self._parametric])

    def rule(self, body: str) -> str:
        return self._names.setdefault(body, f"rule_{len(self._names)}")

    def any_order(self, items: Sequence[str], required: int, first: str, between: str, last: str) -> str:
        """Matches one or more of the items, each at most once. The first `required` of them must all come."""
        name = f"unordered_{len(self._parametric)}"  # Its parameter has a bit for each item that has come.
        more = [f"{between} {item} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, item in enumerate(items)]
        ending = f"{last} %if is_ones([0:{required}])" if required else last
        self._parametric.append(f"{name}::_ : " + "\n | ".join([*more, ending]))
        return f"{first} " + either(f"{item} {name}::{1 << bit:#x}" for bit, item in enumerate(items))

    def terminal(self, body: str) -> str:
        """The lexer never backtracks, so text whose end depends on what follows must be one terminal with it."""
        return self._names.setdefault(body, f"TERMINAL_{len(self._names)}")

    def space(self) -> str:
        return self.terminal(r"/[ \n]{1,4}/") + "?"

    def json(self, schema: Json) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _LAYOUT}))

    def markup(self, markup: str) -> str:
        pieces = enumerate(self._markers.split(markup))
        return " ".join(self._token(piece) if index % 2 else self._text(piece) for index, piece in pieces if piece)

    def text_until(self, closing: str, text: str = TEXT) -> str:
        """Matches what the terminal `text` does, as far as it lacks the closing markup, and then that markup."""
        before, *rest = self._markers.split(closing)
        end = before.strip() or rest[0]
        body = f"(({text}) & ~({TEXT} {json.dumps(end)} {TEXT}))"
        return f"{self.terminal(f'{body} {json.dumps(before)}' if before else body)} {self.markup(''.join(rest))}"

    def _token(self, marker: str) -> str:
        return tokens([self._markers.ids[marker]])

    def _text(self, text: str) -> str:
        return self.terminal(f" {_WORD} ".join(map(json.dumps, text.split(ANY))))


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def tokens(ids: Iterable[int]) -> str:
    return f"<[{','.join(map(str, ids))}]>"
