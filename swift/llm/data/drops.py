"""The account of rows that were left out."""

from collections import Counter, defaultdict

from swift.llm.data.encoder import ANSWER_CUT_OFF, CUT_IN_MEDIA, NOTHING_TRAINED, TOO_LONG, Dropped

_EXAMPLES = 3
_REMEDIES = {
    TOO_LONG: "Raise --max_length (now {max_length}), or set --truncation_strategy to left or right.",
    ANSWER_CUT_OFF: "Raise --max_length (now {max_length}), or set --truncation_strategy to left.",
    CUT_IN_MEDIA: "Raise --max_length (now {max_length}), or lower --max_pixels.",
    NOTHING_TRAINED: 'A row needs an assistant message without "loss": false.',
}


class DropLog:
    """Counts dropped rows by reason, and remembers the first few of each."""

    def __init__(self, max_length: int) -> None:
        self.counts: Counter[str] = Counter()
        self._max_length = max_length
        self._examples: defaultdict[str, list[Dropped]] = defaultdict(list)

    def add(self, row: Dropped, copies: int) -> None:
        self.counts[row.reason] += copies
        # One more than is shown, to know whether the list is complete.
        if len(self._examples[row.reason]) <= _EXAMPLES:
            self._examples[row.reason].append(row)

    def explain(self) -> list[str]:
        """A line for each reason: how many rows, which, and what to change."""
        lines = []
        for reason, count in self.counts.items():
            places = [row.source + (f" ({row.tokens} tokens)" if row.tokens else "") for row in self._examples[reason]]
            shown = ", ".join(places[:_EXAMPLES]) + (" and more" if len(places) > _EXAMPLES else "")
            remedy = _REMEDIES[reason].format(max_length=self._max_length)
            lines.append(f"Dropped {count} {'row' if count == 1 else 'rows'} ({reason}): {shown}. {remedy}")
        return lines
