"""Counts and explains the rows that were dropped, or that look suspect."""

import json
from collections import Counter, defaultdict
from collections.abc import Container
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TextIO

from swift.config.errors import UsageError
from swift.llm.data import columns
from swift.llm.data.bad_rows import BAD_CONTENT, FAILED_IN_PLUGIN, UNKNOWN_COLUMNS, BadRowError
from swift.llm.data.records import Record

TOO_LONG = "longer than max_length"
ANSWER_CUT_OFF = "no trained token left after truncation"
CUT_IN_MEDIA = "max_length would cut an image or a video"
NOTHING_TRAINED = "no answer to train on"
SAME_TOKENS = "both sides of the pair have the same tokens"
CONTROL_TOKEN = "holds a control token of the chat template"

FOR_LENGTH = (TOO_LONG, ANSWER_CUT_OFF, CUT_IN_MEDIA)

LISTING = "dropped_rows.jsonl"
MOST_UNREADABLE = 0.1
_EXAMPLES = 3
_REMEDIES = {
    TOO_LONG: "Raise --max_length (now {max_length}), or set --truncation_strategy to left or right.",
    ANSWER_CUT_OFF: "Raise --max_length (now {max_length}), or set --truncation_strategy to left.",
    CUT_IN_MEDIA: "Raise --max_length (now {max_length}), or lower --max_pixels.",
    SAME_TOKENS: "If truncation cut off their difference, raise --max_length (now {max_length}).",
    NOTHING_TRAINED: 'A row needs an assistant message without "loss": false, and a weight above 0.',
}


@dataclass(frozen=True)
class Dropped:
    source: str
    reason: str
    tokens: int = 0
    fault: str = ""  # This says what is wrong with an unreadable row, and is empty for a well-formed one.

    @classmethod
    def unreadable(cls, record: Record, error: BadRowError) -> "Dropped":
        fault = f"{record.within}: {error}" if record.within else str(error)
        return cls(record.source, error.reason or BAD_CONTENT, fault=fault)


class DropLog:
    """Counts rows by reason, remembers the first few of each, and lists them all in a file."""

    def __init__(self, max_length: int, strict: bool = False, listing: TextIO | None = None) -> None:
        self.counts: Counter[str] = Counter()
        self._max_length, self._strict, self.listing = max_length, strict, listing
        self._examples: defaultdict[str, list[Dropped]] = defaultdict(list)
        self._seen: Counter[str] = Counter()  # Rows are counted per file.
        self._unreadable: Counter[str] = Counter()
        self._first_fault: dict[str, Dropped] = {}
        self._flagged = 0
        self._found: list[str] = []

    def look_at(self, record: Record) -> None:
        """Notes the columns of the first row that has any."""
        if not self._found:
            with suppress(BadRowError):
                self._found = list(row) if isinstance(row := record.decode(), dict) else []

    def keep(self, source: str, control_token: str | None = None) -> None:
        self._seen[source.rpartition(":")[0]] += 1
        if control_token:
            self._flagged += 1
            self._note(Dropped(source, CONTROL_TOKEN, fault=control_token), kept=True)

    def add(self, row: Dropped, copies: int = 1) -> None:
        if row.fault and self._strict:
            raise UsageError(f"{row.source}: {row.fault}")
        self._seen[file := row.source.rpartition(":")[0]] += 1
        if row.fault:
            self._unreadable[file] += 1
            self._first_fault.setdefault(file, row)
        self.counts[row.reason] += copies
        self._note(row, kept=False)

    def require_readable(self, whole: bool = True, partly_read: Container[str] = (), earlier: int = 0) -> None:
        """Unless all rows have been seen, only a file without a single readable one is refused.

        A stream has seen only a part of the files `partly_read`, and has passed `earlier` rows before it began here.
        """
        bad, seen = self._unreadable.total(), self._seen.total() + earlier
        for file, row in self._first_fault.items():
            if self._unreadable[file] == self._seen[file] and file not in partly_read:
                verdict = "The file has no usable row."
                raise UsageError("\n".join([f"{row.source}: {row.fault}", verdict, *self._columns()]))
        if whole and bad > MOST_UNREADABLE * seen:
            verdict = f"{bad:,} of {seen:,} rows are unreadable, which is more than a tenth. Fix or remove them."
            raise UsageError("\n".join([*self.explain("Unreadable:"), verdict, *self._columns()]))

    def _columns(self) -> list[str]:
        return (
            []
            if self.counts.keys() & {UNKNOWN_COLUMNS, FAILED_IN_PLUGIN}
            else [columns.found_and_expected(self._found)]
        )

    def explain(self, verb: str = "Dropped") -> list[str]:
        """Returns a text for each reason, with the number of rows, examples and the remedy."""
        texts = []
        for reason, count in self.counts.items():
            rows, opening = self._examples[reason], f"{verb} {count:,} {'row' if count == 1 else 'rows'} ({reason}):"
            if reason in _REMEDIES:
                places = [row.source + (f" ({row.tokens} tokens)" if row.tokens else "") for row in rows]
                texts.append(f"{opening} {_some(places)}. {_REMEDIES[reason].format(max_length=self._max_length)}")
            else:
                more = ["  and more"] if len(rows) > _EXAMPLES else []
                texts.append("\n".join([opening, *(f"  {row.source}: {row.fault}" for row in rows[:_EXAMPLES]), *more]))
        if self._flagged:
            places = [f"{row.source} ({row.fault})" for row in self._examples[CONTROL_TOKEN]]
            texts.append(
                f"{self._flagged:,} {'row holds' if self._flagged == 1 else 'rows hold'} a control token of the chat "
                f"template, which the model will take for markup: {_some(places)}. Remove it unless that is meant."
            )
        return texts

    def _note(self, row: Dropped, kept: bool) -> None:
        # One more is kept than is shown, to tell whether the list is complete.
        if len(self._examples[row.reason]) <= _EXAMPLES:
            self._examples[row.reason].append(row)
        if self.listing is not None:
            facts = {key: value for key, value in asdict(row).items() if value} | ({"kept": True} if kept else {})
            self.listing.write(json.dumps(facts) + "\n")


def _some(places: list[str]) -> str:
    return ", ".join(places[:_EXAMPLES]) + (" and more" if len(places) > _EXAMPLES else "")
