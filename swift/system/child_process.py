"""Runs a function in a fresh Python process that is connected to its parent, and that notices the parent's death.

`multiprocessing` does not fit. Forking is unsafe once Ray or a tokenizer has started threads, and spawning imports
the user's script again, which would start their job a second time.
"""

import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from swift.system import processes

_PARENT_CHECK_INTERVAL = 0.1


class ChildProcess:
    """Calls `function(connection, *arguments)`, named as "module:name", with the parent's import path.

    The child's connection ends when the parent calls `close` or dies, by `kill -9` too. The child has a session of
    its own, so a terminal's Ctrl-C reaches the parent alone.
    """

    def __init__(
        self, function: str, *arguments: str, env: Mapping[str, str], log: Path | None = None, cwd: Path | None = None
    ) -> None:
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setblocking(True)  # The user may have called `socket.setdefaulttimeout`.
        self.connection = Connection(os.dup(self._socket.fileno()))
        path = [os.path.abspath(entry) for entry in sys.path if os.path.exists(entry or ".")]
        # With `-m`, Ray would put the module's folder on every worker's path.
        code = f"import sys; sys.path[:] = {path!r}; from {__name__} import _main; _main(*sys.argv[1:])"
        with theirs, log.open("ab") if log else nullcontext() as output:
            self._log, self._log_start = log, output.tell() if output else 0
            self._popen = subprocess.Popen(
                [sys.executable, "-c", code, function, str(theirs.fileno()), str(os.getpid()), *arguments],
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.process = psutil.Process(self._popen.pid)

    @property
    def exit_code(self) -> int | None:
        return self._popen.poll()

    def log_tail(self, size: int = 2**18) -> str:
        return processes.tail(self._log, size, self._log_start) if self._log else ""

    def last_lines(self, count: int) -> str:
        """The end of the log, indented to follow an error message."""
        return "".join(f"\n  {line[:200]}" for line in self.log_tail().strip().splitlines()[-count:])

    def close(self, grace: float = 0.0, with_descendants: bool = True) -> int:
        """Gives the child `grace` seconds to exit, then kills it and its descendants. Returns its exit code."""
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Unlike a close, this works while forked children hold a copy.
        try:
            return self._popen.wait(grace)
        except subprocess.TimeoutExpired:
            processes.kill([*(processes.descendants(self.process) if with_descendants else ()), self.process])
            return self._popen.wait()


def _main(function: str, descriptor: str, parent: str, *arguments: str) -> None:
    os.set_inheritable(int(descriptor), False)
    duplicate = socket.socket(fileno=os.dup(int(descriptor)))
    # The watcher inherits a full signal mask, so that it never takes a signal that the function has blocked.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=_disconnect_when_orphaned, args=(duplicate, int(parent)), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    pkgutil.resolve_name(function)(Connection(int(descriptor)), *arguments)


def _disconnect_when_orphaned(connection: socket.socket, parent: int) -> None:
    """A dead parent's forked children may hold its end of the socket open."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_INTERVAL)
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
