"""Scores answers against the rows' labels, for `--metric`."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def score(lines: Iterable[Mapping[str, Any]], metric: str) -> dict[str, float]:
    """Averages over the rows that have a label. A row that failed counts as wrong."""
    totals, count = dict[str, float](), 0
    for line in lines:
        if (label := line.get("labels")) is not None:
            answer, count = line.get("response") or "", count + 1
            own = {"acc": float(answer.strip() == label.strip())} if metric == "acc" else rouge(answer, label)
            totals = {name: totals.get(name, 0.0) + value for name, value in own.items()}
    return {name: total / count for name, total in totals.items()}


def rouge(answer: str, label: str) -> dict[str, float]:
    """Returns F1 scores from 0 to 100."""
    ours, theirs = (_WORD.findall(text.lower()) for text in (answer, label))
    scores = {}
    for size in (1, 2):
        a, b = (Counter(zip(*(words[at:] for at in range(size)), strict=False)) for words in (ours, theirs))
        scores[f"rouge-{size}"] = 200 * (a & b).total() / max(1, a.total() + b.total())
    return scores | {"rouge-l": 200 * _longest_common(ours, theirs) / max(1, len(ours) + len(theirs))}


def _longest_common(a: list[str], b: list[str]) -> int:
    row = [0] * (len(b) + 1)
    for word in a:
        above, row = row, [0]
        for index, other in enumerate(b):
            row.append(above[index] + 1 if word == other else max(above[index + 1], row[-1]))
    return row[-1]
