"""Prints how several models' answers compare: the rows that changed most, and one table of scores."""

import heapq
from collections.abc import Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any

from rich.cells import cell_len, set_cell_size

from swift.llm.data.chat.layouts import first_of
from swift.llm.data.columns import FIRST_TEXT
from swift.pipelines.infer.jobs import InferJob
from swift.pipelines.scoring import ScoreSheet
from swift.pipelines.terminal import Terminal
from swift.system.text import printable

_ROWS_SHOWN = 3
_CHARACTERS_SHOWN = 160


def show_comparison(sheets: Mapping[InferJob, ScoreSheet], terminal: Terminal) -> None:
    first, *others = sheets
    key = sheets[first].ranked_by
    if ranked := {job: sheets[job].means[key] for job in reversed(others) if key and sheets[job].ranked_by == key}:
        best = max(ranked, key=ranked.__getitem__)
        _show_changes(first, best, sheets[first], sheets[best], terminal)
    elif others:
        _show_differences(first, others[-1], terminal)
    for job in sheets:
        terminal.line("results", f"{job.name}: {job.results.path}")
    terminal.out.print("\n" + _table(sheets))


def _show_changes(first: InferJob, best: InferJob, before: ScoreSheet, after: ScoreSheet, terminal: Terminal) -> None:
    changes = [new - old for old, new in zip(before.by_row, after.by_row, strict=True)]
    for word, sign in ("better", 1), ("worse", -1):
        rows = [row for row, change in enumerate(changes) if sign * change > 0]
        count = f"{len(rows):,} of {len(changes):,} rows"
        terminal.line(word, f"{count} by {before.ranked_by}, from {first.name} to {best.name}")
        shown = heapq.nlargest(_ROWS_SHOWN, rows, key=lambda row: abs(changes[row]))
        notes = {row: f": {before.by_row[row]:.4g} to {after.by_row[row]:.4g}" for row in shown}
        _show_rows(notes, first, best, terminal)


def _show_differences(first: InferJob, last: InferJob, terminal: Terminal) -> None:
    pairs = enumerate(zip(first.lines(), last.lines(), strict=True))
    rows = [row for row, (old, new) in pairs if old["response"] != new["response"]]
    terminal.line("changed", f"{len(rows):,} answers, from {first.name} to {last.name}; no metric scores single rows")
    _show_rows(dict.fromkeys(rows[:_ROWS_SHOWN], ""), first, last, terminal)


def _show_rows(notes: Mapping[int, str], first: InferJob, other: InferJob, terminal: Terminal) -> None:
    pairs = islice(enumerate(zip(first.lines(), other.lines(), strict=True)), max(notes, default=-1) + 1)
    lines = {row: pair for row, pair in pairs if row in notes}
    for row, note in notes.items():
        old, new = (_on_one_line(line.get("error") or line["response"]) for line in lines[row])
        # Long answers are shown from just before where they part.
        parting = next((at for at, (a, b) in enumerate(zip_longest(old, new)) if a != b), 0)
        start = parting - _CHARACTERS_SHOWN // 4 if parting > _CHARACTERS_SHOWN * 3 // 4 else 0
        asked = [one for one in lines[row][1]["messages"] if isinstance(one, dict) and one.get("role") == "user"]
        text = asked[-1].get("content") if asked else lines[row][1].get(first_of(lines[row][1], FIRST_TEXT) or "")
        cells = [["question", _excerpt(_on_one_line(text), 0)]] if text is not None else []
        if (label := lines[row][1]["labels"]) is not None:
            cells.append(["label", _excerpt(text := _on_one_line(label), start if start < len(text) else 0)])
        cells += [[first.name, _excerpt(old, start)], [other.name, _excerpt(new, start)]]
        terminal.out.print(f"  row {row + 1}{note}\n{_aligned(cells, indent=4)}")


def _table(sheets: Mapping[InferJob, ScoreSheet]) -> str:
    """Has a line for each model, or a line for each score where that is narrower."""
    keys = list(dict.fromkeys(key for sheet in sheets.values() for key in sheet.means))
    cells = [["", *keys, "failed"]]
    for job, sheet in sheets.items():
        scores = (f"{sheet.means[key]:.4f}" if key in sheet.means else "-" for key in keys)
        cells.append([job.name, *scores, f"{job.failed:,}"])
    wide, tall = _aligned(cells), _aligned(list(zip(*cells, strict=True)))
    return wide if wide.index("\n") <= max(100, tall.index("\n")) else tall


def _aligned(cells: Sequence[Sequence[str]], indent: int = 0) -> str:
    """A table of rich's would cut its cells to the terminal's width."""
    cells = [[_on_one_line(cell) for cell in line] for line in cells]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(" " * indent + "  ".join(map(set_cell_size, line, widths)).rstrip() for line in cells)


def _on_one_line(value: Any) -> str:
    return printable(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def _excerpt(text: str, start: int) -> str:
    end = start + _CHARACTERS_SHOWN
    return "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
