"""Keeps what the guard knows of a job in its run folder, as status.json, for `swift status`."""

import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from swift.config.devices import DEFAULT_ROLE
from swift.ray import timeouts
from swift.ray.lockstep.report.failure_report import rank_as_json
from swift.ray.lockstep.snapshot import GroupView
from swift.system import processes
from swift.system.files import read_json, write_json

FILE = "status.json"
ACTIVITIES = "activities.json"
POINTER = "run-folder"  # It lies in a job's temporary folder, so that a running job is found from anywhere.


class StatusWriter:
    """Writes from a thread of its own, so that a slow file system cannot hold up the guard."""

    def __init__(self, driver: int, private_folder: Path, roles: Sequence[str]) -> None:
        self._driver = {"host": socket.gethostname(), "pid": driver, "started": psutil.Process(driver).create_time()}
        self._pointer, self._has_default = private_folder / POINTER, DEFAULT_ROLE in roles
        self._folder: Path | None = None
        self._views: dict[str, GroupView] = {}
        self._endings: dict[str, dict[str, str]] = {}  # The roles that have no ranks any more are here.
        self._writing, self._stopped = threading.RLock(), False
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def post(self, folder: Path | None, roles: Sequence[str], view: GroupView) -> None:
        for role in roles:
            self._endings.pop(role, None)
            self._views[role] = view
        if folder != self._folder:
            with self._writing:
                if folder is not None:
                    self._pointer.write_text(str(folder))
                self._folder = folder
                self._write()

    def end(self, roles: Sequence[str], error: Exception | None, is_final: bool = False) -> None:
        """With `is_final`, the file is left to the driver unless other roles go on, until the next `post`."""
        self._endings.update(dict.fromkeys(roles, _ending(error)))
        if is_final:
            with self._writing:
                is_over = self._views.keys() <= self._endings.keys()
                self._write(_ending(error) if is_over and error else {})
                if is_over:
                    self._folder = None

    def stop(self) -> None:
        """The ranks are about to be killed on purpose, which must not be recorded as their failure."""
        self._stopped = True

    def _keep_writing(self) -> None:
        while True:
            size = sum(len(view.ranks) for view in list(self._views.values()))
            time.sleep(timeouts.STATUS_INTERVAL * max(1, size / 256))
            self._write()

    def _write(self, ending: dict[str, str] | None = None) -> None:
        with self._writing, suppress(OSError):
            if self._folder is None or self._stopped:
                return
            now, roles = time.monotonic(), dict[str, Any]()
            for role, view in list(self._views.items()):
                ranks = [rank_as_json(rank) | {"seconds_since_move": round(now - rank.moved, 1)} for rank in view.ranks]
                roles[role] = {"state": "running", **self._endings.get(role, {}), "ranks": ranks}
            main = DEFAULT_ROLE if self._has_default else next(iter(roles))
            document = {"state": "running", **(ending or {}), "updated": time.time(), "driver": self._driver}
            write_json(self._folder / FILE, document | {"ranks": roles.get(main, {}).get("ranks", []), "roles": roles})


class Activities:
    """What roles are doing between their ranks' steps, which only the driver knows."""

    def __init__(self, folder: Path) -> None:
        self._path, self._posted = folder / ACTIVITIES, 0.0

    def post(self, by_role: Mapping[str, str], may_skip: bool = False) -> None:
        if not may_skip or time.monotonic() - self._posted > timeouts.STATUS_INTERVAL:
            self._posted = time.monotonic() if may_skip else 0.0
            with suppress(OSError):
                write_json(self._path, by_role)


def conclude(folder: Path, error: BaseException | None) -> None:
    """Records how the job ended, unless that is known already. A role that was never restarted fails the job."""
    with suppress(OSError, ValueError):
        (folder / ACTIVITIES).unlink(missing_ok=True)
        document = read_json(folder / FILE)
        if document["state"] == "running":
            roles, ending = document.get("roles", {}).values(), _ending(error)
            for role in roles:
                if role["state"] == "running":
                    role["state"] = "finished" if error is None else "stopped"
                elif role["state"] == "failed" and error is None:
                    ending = {"state": "failed", "summary": role["summary"]}
            write_json(folder / FILE, document | ending | {"updated": time.time()})


def _ending(error: BaseException | None) -> dict[str, str]:
    state = "finished" if error is None else "failed" if isinstance(error, Exception) else "stopped"
    return {"state": state, "summary": str(error or "").partition("\n")[0]}


def read(folder: Path) -> dict[str, Any] | None:
    """Returns the status, with the state "killed" for a job that is gone and recorded no end."""
    try:
        document = read_json(folder / FILE)
        if document["state"] == "running" and not _lives(document["driver"], document["updated"]):
            document["state"] = "killed"
        if document["state"] == "running" and (folder / ACTIVITIES).exists():
            for role, text in read_json(folder / ACTIVITIES).items():
                document["roles"].setdefault(role, {"state": "running", "ranks": []})["activity"] = text
        return document if isinstance(document["ranks"], list) else None
    except (OSError, ValueError, KeyError, TypeError):  # The file is missing, or is another program's.
        return None


def _lives(driver: dict[str, Any], updated: float) -> bool:
    if driver["host"] != socket.gethostname():
        return time.time() - updated < timeouts.STATUS_STALE
    try:
        process = psutil.Process(driver["pid"])
        return processes.alive(process) and bool(abs(process.create_time() - driver["started"]) < 2)
    except psutil.Error:
        return False
