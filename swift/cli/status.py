"""`swift status`: where each rank of a job is, from the files in its run folder."""

import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from swift.cli.parser import Parser
from swift.config.errors import UsageError
from swift.ray.lockstep.report import status_file
from swift.ray.lockstep.report.slow_ranks_file import read_slow_ranks
from swift.ray.lockstep.wording import name_ranks
from swift.system.files import read_json
from swift.system.locks import is_locked

_MOST_ROWS = 32
_HEADLINES = {
    "running": "is running",
    "finished": "has finished",
    "failed": "has failed",
    "stopped": "was stopped by a signal",
    "killed": "was killed, and left no report",
    "ended": "is not running",
}


def status_main(argv: Sequence[str]) -> None:
    parser = Parser(prog="swift status", description="Show where each rank of a job is.")
    parser.add_argument("folder", nargs="?", metavar="RUN_FOLDER", help="Unset: the running job, or the newest run.")
    parser.add_argument("--json", action="store_true", help="Print `ranks` as in failure.json.")
    options = parser.parse_args(argv)
    status = find(options.folder)
    print(json.dumps(status, indent=2) if options.json else render(status))


def find(given: str | None) -> dict[str, Any]:
    """Returns the run in a folder, or else the newest under it; a running job comes first."""
    root = Path(given or ".").expanduser().resolve()
    if not root.is_dir():
        raise UsageError(f"There is no folder {given}.")
    if given and (status := _status_of(root)):
        return status
    places = ("", "*/", "*/*/", "output/*/*/")
    files = (root.glob(place + name) for place in places for name in (status_file.FILE, "logging.jsonl"))
    folders = {file.parent for file in chain.from_iterable(files)} | (set() if given else _running_folders())
    found = list(filter(None, map(_status_of, folders)))
    found.sort(key=lambda run: (run["state"] == "running", Path(run["folder"]).is_relative_to(root), run["updated"]))
    if not found:
        nothing = "There is no run" if given else "No job is running, and there is no run"
        raise UsageError(f"{nothing} in {root}. Name a job's --output_dir.")
    return found[-1] | {"also_running": [run["folder"] for run in found[:-1] if run["state"] == "running"]}


def render(status: dict[str, Any]) -> str:
    age = time.time() - status["updated"]
    lines = [f"{status['folder']} {_HEADLINES[status['state']]}{f' (last update {age:.0f} s ago)' if age > 5 else ''}."]
    lines += filter(None, [status.get("summary")])
    lines += [slow["summary"] for slow in status.get("slow_ranks", ())[:_MOST_ROWS]]
    if len(roles := status.get("roles", {})) > 1 and status["state"] != "finished":
        for name, role in roles.items():
            is_current = role["state"] == "failed" or status["state"] == "running"
            headline = _HEADLINES[role["state"] if is_current else "ended"]
            doing = f": {role['activity']}" if "activity" in role and role["state"] == "running" else ""
            lines += ["", f"Role {name} {headline}{doing}.", *filter(None, [role.get("summary")])]
            lines += _table(role["ranks"]) if role["ranks"] else []
    elif status["ranks"] and status["state"] != "finished":
        lines += ["", *_table(status["ranks"])]
    lines += [f"Also running: {folder}" for folder in status.get("also_running", ())]
    return "\n".join(lines)


def _table(ranks: list[dict[str, Any]]) -> list[str]:
    rank_sets: defaultdict[object, list[dict[str, Any]]] = defaultdict(list)
    for rank in ranks:
        rank_sets[rank["rank"] if len(ranks) <= _MOST_ROWS else (rank["state"], *rank["stack"][:1])].append(rank)
    rows = [("rank", "pid", "step", "collectives", "moved", "state", "place")]
    for alike in sorted(rank_sets.values(), key=len)[:_MOST_ROWS]:
        first = alike[0]
        names = name_ranks(rank["rank"] for rank in alike).partition(" ")[2]
        pid = str(first["pid"]) if len(alike) == 1 else ""
        step = ", ".join(filter(None, [first["step"], first["note"]]))
        ages = [rank["seconds_since_move"] for rank in alike if "seconds_since_move" in rank]
        moved = f"{max(ages):.0f} s ago" if ages else ""
        place = next(iter(first["stack"]), "")
        rows.append((names, pid, step, str(first["collectives"]), moved, first["state"], place))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(rank_sets) > _MOST_ROWS:
        lines.append("... and more; --json lists every rank.")
    return lines


def _status_of(folder: Path) -> dict[str, Any] | None:
    status = status_file.read(folder)
    if (status is None or status["state"] != "running") and is_locked(folder):
        summary = "It has no ranks to show: they are starting or ending, or it runs in one process."
        status = {"state": "running", "summary": summary, "updated": time.time(), "ranks": []}
    elif status is None and (log := folder / "logging.jsonl").exists():
        status = {"state": "ended", "updated": log.stat().st_mtime, "ranks": []}
    elif status is not None and status["state"] == "failed":
        with suppress(OSError, ValueError, KeyError):
            failure = read_json(folder / "failure.json")
            status |= {name: failure[name] for name in ("kind", "suspects", "role") if name in failure}
            roles = status.get("roles", {})
            failed = roles.get(failure.get("role") or next(iter(roles), None), status)
            if failed["ranks"] == status["ranks"]:
                status["ranks"] = failure["ranks"]
            failed["ranks"] = failure["ranks"]
    if status and status["state"] == "running":
        status["slow_ranks"] = read_slow_ranks(folder)
    return status and {"folder": str(folder)} | status


def _running_folders() -> set[Path]:
    folders = set()
    for root in {os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "/tmp"}:
        for pointer in Path(root).glob(f"swift-*/{status_file.POINTER}"):
            with suppress(OSError):
                if pointer.stat().st_uid == os.getuid():
                    folders.add(Path(pointer.read_text()))
    return folders
