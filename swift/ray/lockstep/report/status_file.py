"""status.json: what the guard knows of a job, kept in its run folder for `swift status`."""

import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from swift.ray import timeouts
from swift.ray.lockstep.report.failure_report import rank_as_json
from swift.ray.lockstep.snapshot import GroupView
from swift.system import processes
from swift.system.files import read_json, write_json

FILE = "status.json"
POINTER = "run-folder"  # In a job's temporary folder, so that a running job is found from anywhere.


class StatusWriter:
    """Written by a thread of its own, so that a slow file system cannot hold up the guard."""

    def __init__(self, driver: int, private_folder: Path) -> None:
        self._driver = {"host": socket.gethostname(), "pid": driver, "started": psutil.Process(driver).create_time()}
        self._pointer = private_folder / POINTER
        self._latest: tuple[Path, GroupView] | None = None
        self._writing = threading.Lock()
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def post(self, folder: Path | None, view: GroupView) -> None:
        first = self._latest is None or self._latest[0] != folder
        self._latest = None if folder is None else (folder, view)
        if first and folder is not None:
            self._pointer.write_text(str(folder))
            self._write()

    def settle(self) -> None:
        """Write for the last time, and leave the file to the driver."""
        self._write()
        with self._writing:
            self._latest = None

    def _keep_writing(self) -> None:
        while True:
            size = len(latest[1].ranks) if (latest := self._latest) else 0
            time.sleep(timeouts.STATUS_INTERVAL * max(1, size / 256))
            self._write()

    def _write(self) -> None:
        with self._writing, suppress(OSError):
            if (latest := self._latest) is None:
                return
            folder, view = latest
            now = time.monotonic()
            ranks = [rank_as_json(state) | {"seconds_since_move": round(now - state.moved, 1)} for state in view.ranks]
            document = {"state": "running", "updated": time.time(), "driver": self._driver, "ranks": ranks}
            write_json(folder / FILE, document)


def conclude(folder: Path, error: BaseException | None) -> None:
    """Record how the job ended, unless that is known already."""
    with suppress(OSError, ValueError):
        document = read_json(folder / FILE)
        if document["state"] == "running":
            state = "finished" if error is None else "failed" if isinstance(error, Exception) else "stopped"
            summary = str(error or "").partition("\n")[0]
            write_json(folder / FILE, document | {"state": state, "summary": summary, "updated": time.time()})


def read(folder: Path) -> dict[str, Any] | None:
    """The status, with the state "killed" for a job that vanished without a word."""
    try:
        document = read_json(folder / FILE)
        if document["state"] == "running" and not _lives(document["driver"], document["updated"]):
            document["state"] = "killed"
        return document if isinstance(document["ranks"], list) else None
    except (OSError, ValueError, KeyError, TypeError):  # Another program's file of that name, or none.
        return None


def _lives(driver: dict[str, Any], updated: float) -> bool:
    if driver["host"] != socket.gethostname():
        return time.time() - updated < timeouts.STATUS_STALE
    try:
        process = psutil.Process(driver["pid"])
        return processes.alive(process) and bool(abs(process.create_time() - driver["started"]) < 2)
    except psutil.Error:
        return False
