"""The files through which a rank talks to its node's monitor.

Files never block the writer, and what a rank wrote can still be read after it has died.
"""

import os
import pickle
import struct
import time
from contextlib import suppress
from pathlib import Path

from swift.ray import timeouts
from swift.ray.lockstep.snapshot import Snapshot
from swift.system import processes

_LENGTH = struct.Struct("<Q")
HEARTBEAT = struct.Struct("<d")  # It holds when the rank's Python last let another thread run.


class RankMailbox:
    """One rank's folder. It lies in a folder that only its owner can enter, so its pickles can be trusted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.output, self.errors, self.messages = folder / "output", folder / "errors", folder / "messages"
        self.snapshot, self.heartbeat = folder / "snapshot", folder / "heartbeat"
        self.preamble = folder / "preamble"  # It holds what the rank prints before its first step names a log.
        self.interrupt = folder / "interrupt"  # The monitor creates it once the driver has been asked to stop.

    def create(self) -> None:
        self.folder.mkdir()
        for file in (self.output, self.errors, self.messages):
            file.touch()
        self.heartbeat.write_bytes(HEARTBEAT.pack(0.0))

    def size(self) -> int:
        return self.output.stat().st_size + self.messages.stat().st_size

    def write_snapshot(self, snapshot: Snapshot) -> None:
        draft = self.folder / "draft"
        draft.write_bytes(pickle.dumps(snapshot))
        draft.replace(self.snapshot)

    def touch_snapshot(self) -> None:
        os.utime(self.snapshot)

    def append_message(self, payload: bytes) -> None:
        with open(self.messages, "ab") as file:
            file.write(_LENGTH.pack(len(payload)) + payload)

    def note_exit(self, status: int) -> None:
        with suppress(OSError):
            (self.folder / "exit").write_text(f"{status}")

    def note_log(self, log: Path, start: int) -> None:
        """Say where the rank's output now goes. What lies before `start` is from an earlier process."""
        (self.folder / "log").write_bytes(pickle.dumps((log, start)))


class Tail:
    """Reads the new text in a file. Half a line is held back for a while, in case the rest follows."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._held_since: float | None = None

    def read(self, whole_lines: bool) -> str:
        size = self._path.stat().st_size
        if size == self._offset:
            return ""
        if size < self._offset:  # Opening /dev/stdout for writing empties the file.
            self._offset = 0
        data, now = _read_from(self._path, self._offset), time.monotonic()
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end or self._held_since is None:
            self._held_since = now
        if whole_lines and now - self._held_since < timeouts.SILENT:
            data = data[:end]
        if data:
            self._held_since = None
        self._offset += len(data)
        return data.decode(errors="replace")


class MailboxReader:
    """Each read returns what is new since the last."""

    def __init__(self, mailbox: RankMailbox) -> None:
        self.mailbox = mailbox
        self.output, self.errors = Tail(mailbox.output), Tail(mailbox.errors)
        self._messages = 0
        self._snapshot = b""

    def snapshot(self) -> Snapshot | None:
        with suppress(FileNotFoundError):
            if (data := self.mailbox.snapshot.read_bytes()) != self._snapshot:
                self._snapshot = data
                snapshot: Snapshot = pickle.loads(data)
                return snapshot
        return None

    def silence(self) -> float:
        """Returns the seconds since the probe last wrote or touched its snapshot."""
        try:
            return time.time() - self.mailbox.snapshot.stat().st_mtime
        except FileNotFoundError:
            return 0.0

    def without_gil(self) -> float:
        """Returns the seconds since the last heartbeat."""
        last: float = HEARTBEAT.unpack(self.mailbox.heartbeat.read_bytes())[0]
        return time.monotonic() - last if last else 0.0

    def exit_status(self) -> int | None:
        try:
            return int((self.mailbox.folder / "exit").read_text())
        except (OSError, ValueError):
            return None

    def messages(self) -> list[bytes]:
        data, at, payloads = _read_from(self.mailbox.messages, self._messages), 0, []
        while (start := at + _LENGTH.size) <= len(data):
            end = start + _LENGTH.unpack_from(data, at)[0]
            if end > len(data):
                break
            payloads.append(data[start:end])
            at = end
        self._messages += at
        return payloads

    def log_tail(self, size: int = 65_536) -> str:
        try:
            log, start = pickle.loads((self.mailbox.folder / "log").read_bytes())
            return processes.tail(log, size, start)
        except (OSError, EOFError):
            return ""


def _read_from(path: Path, offset: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read()
