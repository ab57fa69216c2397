"""Starts a script as the child of a rank's actor, which therefore learns how it really ended."""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from swift.ray.lockstep.observe.rank_mailbox import RankMailbox
from swift.ray.protocol import Script

# This is one expression, so it leaves no name in `__main__`, and nothing of ours on the script's path.
_BOOTSTRAP = """(lambda sys: (
    sys.flags.safe_path or sys.path.pop(0),
    sys.path.append({root!r}),
    main := __import__("swift.ray.rank.script_main").ray.rank.script_main.main,
    sys.path.pop(),
    main(),
))(__import__("sys"))"""


def start(script: Script, mailbox: RankMailbox, cwd: str | None, variables: Mapping[str, str]) -> int:
    """Returns the child's pid. Its output, and later its exit status, go to the mailbox."""
    bootstrap = " ".join(_BOOTSTRAP.format(root=str(Path(__file__).parents[3])).splitlines())
    words = [str(mailbox.folder), "module" if script.module else "path", script.target, *script.arguments]
    mailbox.note_log(mailbox.errors, 0)
    with open(mailbox.output, "ab") as output, open(mailbox.errors, "ab") as errors:
        child = subprocess.Popen(
            [sys.executable, "-u", "-c", bootstrap, *words],
            cwd=cwd if cwd and os.path.isdir(cwd) else None,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
        )
    threading.Thread(target=lambda: mailbox.note_exit(child.wait()), daemon=True).start()
    return child.pid
