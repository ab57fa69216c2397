"""Writes the result file: one line per row, in order, even if answers come out of order or the job dies.

A hidden job file beside it begins with the job's identity. Its other lines are answers that wait for an earlier row,
or that will replace the line of a row that failed.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from swift.config.errors import UsageError
from swift.system.files import replacing, sync
from swift.system.locks import take_lock
from swift.system.text import json_line

FORMAT_VERSION = 1
_OPENING = b'{"response": '
_MOST_STALE_LINES = 1024  # The job file is rewritten once it has this many lines that are no longer needed.

Continues = Callable[[Mapping[str, Any]], bool]  # It says whether this job may go on from a job of that identity.


class ResultFile:
    def __init__(self, path: Path, job: Mapping[str, Any], continues: Continues | None = None) -> None:
        self.path, self._job, self._job_path = path, dict(job), _job_path_of(path)
        self.early: dict[int, str] = {}
        self._reopened: set[int] = set()  # These rows have a line that says they failed, and are to be asked again.
        self._replacements: dict[int, str] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not path.is_file():
                raise OSError(0, "it is no ordinary file")
            self._is_new = not path.exists()
            self._file = path.open("a+b")
        except OSError as error:
            raise UsageError(f"Cannot write --result_path {path}: {error.strerror}.") from None
        try:
            # Another job may have replaced the file between the opening and the locking.
            if not take_lock(self._file.fileno()) or not os.path.samestat(os.fstat(self._file.fileno()), path.stat()):
                raise UsageError(f"Another job is writing to {path}. Give this one its own --result_path.")
            self._read_job_file(continues or self._job.__eq__)
            self._count = self._drop_partial_line()
        except UsageError:
            self._file.close()
            raise
        if behind := {index: line for index, line in self.early.items() if index < self._count}:
            self._replacements = {index: behind[index] for index in self._failed() if index in behind}
        self.early = {index: line for index, line in self.early.items() if index not in behind}
        self._job_file: BinaryIO | None = None
        self._buffered_lines = 0
        self._rewrite_job_file(finished=False)
        self._write_what_is_due()

    @property
    def written(self) -> int:
        return self._count - len(self._reopened)

    def has(self, index: int) -> bool:
        return (index < self._count and index not in self._reopened) or index in self.early

    def reopen_failed(self) -> int:
        """Makes the rows that failed due again, and returns their number. Their lines stay until `finish`."""
        self._replace_lines()
        self._reopened = {*self._failed()}
        early = [index for index, text in self.early.items() if "error" in json.loads(text)]
        for index in early:
            del self.early[index]
        self._rewrite_job_file(finished=False)
        return len(self._reopened) + len(early)

    def lines(self) -> Iterator[Any]:
        """Yields each line's value, or None for a line that is not JSON."""
        with self.path.open("rb") as file:
            yield from map(_parsed, file)

    def add(self, index: int, line: Mapping[str, Any]) -> None:
        (self._replacements if index in self._reopened else self.early)[index] = text = json_line(line)
        self._reopened.discard(index)
        if index != self._count and self._job_file:
            self._job_file.write(json_line([index, text]).encode())
            self._job_file.flush()
            self._buffered_lines += 1
        self._write_what_is_due()
        if self._buffered_lines > 2 * (len(self.early) + len(self._replacements)) + _MOST_STALE_LINES:
            self._rewrite_job_file(finished=False)

    def finish(self) -> None:
        self._replace_lines()
        self._rewrite_job_file(finished=True)

    def discard(self) -> None:
        self._count, self.early = 0, {}

    def close(self) -> None:
        if not self._count and not self.early:
            self.path.unlink(missing_ok=True)
            self._job_path.unlink(missing_ok=True)
        for file in filter(None, (self._job_file, self._file)):
            with suppress(OSError):  # A full disk has been reported already.
                file.close()

    def _write_what_is_due(self) -> None:
        while self._count in self.early:
            self._file.write(self.early.pop(self._count).encode())
            self._count += 1
        self._file.flush()

    def _failed(self) -> Iterator[int]:
        return (index for index, line in enumerate(self.lines()) if isinstance(line, dict) and "error" in line)

    def _replace_lines(self) -> None:
        """The file is replaced whole. Until then the new answers are safe in the job file."""
        if not self._replacements:
            return
        with replacing(target := self.path.resolve()) as draft, target.open("rb") as old:
            draft.unlink(missing_ok=True)
            file = draft.open("a+b")
            take_lock(file.fileno())
            file.writelines(self._replacements.get(index, "").encode() or line for index, line in enumerate(old))
            file.flush()
            os.fsync(file.fileno())
            shutil.copymode(target, draft)
        sync(target.parent)
        self._file.close()
        self._file, self._replacements = file, {}

    def _read_job_file(self, continues: Continues) -> None:
        lines = self._job_path.read_bytes().splitlines() if self._job_path.is_file() else []
        header, *buffered = map(_parsed, lines or [b""])
        theirs = header.get("job") if isinstance(header, dict) else None
        if isinstance(theirs, dict) and continues(theirs):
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
        waiting = self.early | self._replacements
        with replacing(self._job_path) as draft:
            file = draft.open("wb")
            file.writelines(json_line(line).encode() for line in (header, *waiting.items()))
            file.flush()
            os.fsync(file.fileno())
        if self._job_file:
            self._job_file.close()
        self._job_file, self._buffered_lines = file, len(waiting)


def earlier_in(folder: Path, continues: Continues, finished_too: bool) -> Path | None:
    """Returns the newest result file that this job may go on with."""
    for path in sorted(folder.glob("*.jsonl"), reverse=True):
        with suppress(OSError), _job_path_of(path).open("rb") as file:
            match _parsed(file.readline()):
                case {"format_version": version, "job": dict(job), "finished": finished} if version == FORMAT_VERSION:
                    if continues(job) and (finished_too or not finished):
                        return path
    return None


def _job_path_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.job")


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None
