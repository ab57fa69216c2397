"""Writes and scores the result file: one line per row, in order, even if answers come out of order or the job dies.

A hidden job file beside it begins with the job's identity. Its other lines are answers that wait for an earlier row.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from swift.config.errors import UsageError
from swift.system.files import replacing
from swift.system.locks import take_lock
from swift.system.text import json_line

FORMAT_VERSION = 1
_OPENING = b'{"response": '
_MOST_STALE_LINES = 1024  # The job file is rewritten once it has this many lines that are no longer needed.
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


class ResultFile:
    def __init__(self, path: Path, job: Mapping[str, Any]) -> None:
        self.path, self._job, self._job_path = path, dict(job), _job_path_of(path)
        self.early: dict[int, str] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not path.is_file():
                raise OSError(0, "it is no ordinary file")
            self._is_new = not path.exists()
            self._file = path.open("a+b")
        except OSError as error:
            raise UsageError(f"Cannot write --result_path {path}: {error.strerror}.") from None
        try:
            if not take_lock(self._file.fileno()):
                raise UsageError(f"Another job is writing to {path}. Give this one its own --result_path.")
            self._read_job_file()
            self.written = self._drop_partial_line()
        except UsageError:
            self._file.close()
            raise
        self.early = {index: line for index, line in self.early.items() if index >= self.written}
        self._job_file: BinaryIO | None = None
        self._buffered_lines = 0
        self._rewrite_job_file(finished=False)
        self._write_what_is_due()

    def has(self, index: int) -> bool:
        return index < self.written or index in self.early

    def lines(self) -> Iterator[Any]:
        """Yields each line's value, or None for a line that is not JSON."""
        with self.path.open("rb") as file:
            yield from map(_parsed, file)

    def add(self, index: int, line: Mapping[str, Any]) -> None:
        self.early[index] = text = json_line(line)
        if index != self.written and self._job_file:
            self._job_file.write(json_line([index, text]).encode())
            self._job_file.flush()
            self._buffered_lines += 1
        self._write_what_is_due()
        if self._buffered_lines > 2 * len(self.early) + _MOST_STALE_LINES:
            self._rewrite_job_file(finished=False)

    def finish(self) -> None:
        self._rewrite_job_file(finished=True)

    def discard(self) -> None:
        self.written, self.early = 0, {}

    def close(self) -> None:
        if not self.written and not self.early:
            self.path.unlink(missing_ok=True)
            self._job_path.unlink(missing_ok=True)
        for file in filter(None, (self._job_file, self._file)):
            with suppress(OSError):  # A full disk has been reported already.
                file.close()

    def _write_what_is_due(self) -> None:
        while self.written in self.early:
            self._file.write(self.early.pop(self.written).encode())
            self.written += 1
        self._file.flush()

    def _read_job_file(self) -> None:
        lines = self._job_path.read_bytes().splitlines() if self._job_path.is_file() else []
        header, *buffered = map(_parsed, lines or [b""])
        theirs = header.get("job") if isinstance(header, dict) else None
        if theirs == self._job:
            self.early = {entry[0]: entry[1] for entry in buffered if isinstance(entry, list)}
        elif self.path.stat().st_size or (any(buffered) and not self._is_new):
            other = [name for name, value in self._job.items() if theirs and theirs.get(name) != value]
            why = f", which differs in: {', '.join(other)}" if other else ""
            raise UsageError(
                f"{self.path} holds the results of another job{why}. "
                "It is left as it is. Give another --result_path, or move it away."
            )

    def _drop_partial_line(self) -> int:
        self._file.seek(0)
        count = size = 0
        for line in self._file:
            if line.endswith(b"\n"):
                count, size = count + 1, size + len(line)
            elif not _OPENING.startswith(line[: len(_OPENING)]):
                raise UsageError(f"The end of {self.path} is not this job's. Give another --result_path.")
        self._file.truncate(size)
        return count

    def _rewrite_job_file(self, finished: bool) -> None:
        os.fsync(self._file.fileno())  # The answers that leave the job file must be on the disk first.
        header = {"format_version": FORMAT_VERSION, "job": self._job, "finished": finished}
        with replacing(self._job_path) as draft:
            file = draft.open("wb")
            file.writelines(json_line(line).encode() for line in (header, *self.early.items()))
            file.flush()
            os.fsync(file.fileno())
        if self._job_file:
            self._job_file.close()
        self._job_file, self._buffered_lines = file, len(self.early)


def unfinished_in(folder: Path, job: Mapping[str, Any]) -> Path | None:
    for path in sorted(folder.glob("*.jsonl"), reverse=True):
        with suppress(OSError), _job_path_of(path).open("rb") as file:
            if _parsed(file.readline()) == {"format_version": FORMAT_VERSION, "job": job, "finished": False}:
                return path
    return None


def _job_path_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.job")


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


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
