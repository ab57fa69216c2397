"""The files through which a rank talks to its node's monitor.

Files never block the writer, and what a rank wrote can still be read after it has died.
"""

import os
import pickle
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from swift.ray.lockstep.snapshot import Snapshot

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Spool:
    """One rank's folder. It lies in a folder that only its owner can enter, so its pickles can be trusted."""

    folder: Path

    @property
    def output(self) -> Path:
        return self.folder / "output"

    @property
    def preamble(self) -> Path:
        """What a rank prints before its first step, when it is not yet known where its output should go."""
        return self.folder / "preamble"

    @property
    def messages(self) -> Path:
        return self.folder / "messages"

    @property
    def snapshot(self) -> Path:
        return self.folder / "snapshot"

    def create(self) -> None:
        self.folder.mkdir()
        self.output.touch()
        self.messages.touch()

    def size(self) -> int:
        return self.output.stat().st_size + self.messages.stat().st_size

    def write_snapshot(self, snapshot: Snapshot) -> None:
        draft = self.folder / "draft"
        draft.write_bytes(pickle.dumps(snapshot))
        draft.replace(self.snapshot)

    def beat(self) -> None:
        os.utime(self.snapshot)

    def append_message(self, payload: bytes) -> None:
        with open(self.messages, "ab") as file:
            file.write(_LENGTH.pack(len(payload)) + payload)

    def note_log(self, log: Path, start: int) -> None:
        """Say where the rank's output now goes. What lies before `start` is from an earlier process."""
        (self.folder / "log").write_bytes(pickle.dumps((log, start)))


class SpoolReader:
    """Each read returns what is new since the last."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self._output = self._messages = 0
        self._snapshot = b""

    def snapshot(self) -> Snapshot | None:
        with suppress(FileNotFoundError):
            if (data := self.spool.snapshot.read_bytes()) != self._snapshot:
                self._snapshot = data
                snapshot: Snapshot = pickle.loads(data)
                return snapshot
        return None

    def silence(self) -> float:
        """Seconds since the probe's last beat."""
        try:
            return time.time() - self.spool.snapshot.stat().st_mtime
        except FileNotFoundError:
            return 0.0

    def output(self, whole_lines: bool) -> str:
        data = _read_from(self.spool.output, self._output)
        if whole_lines:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        self._output += len(data)
        return data.decode(errors="replace")

    def messages(self) -> list[bytes]:
        data, at, payloads = _read_from(self.spool.messages, self._messages), 0, []
        while (start := at + _LENGTH.size) <= len(data):
            end = start + _LENGTH.unpack_from(data, at)[0]
            if end > len(data):
                break
            payloads.append(data[start:end])
            at = end
        self._messages += at
        return payloads

    def last_words(self, size: int = 65_536) -> str:
        try:
            log, start = pickle.loads((self.spool.folder / "log").read_bytes())
            return _read_from(log, max(start, log.stat().st_size - size)).decode(errors="replace")
        except (OSError, EOFError):
            return ""


def _read_from(path: Path, offset: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read()
