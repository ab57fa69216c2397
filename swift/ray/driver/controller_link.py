"""The driver's connections to its controller, the child process that talks to Ray on its behalf."""

import logging
import os
import pickle
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, Literal

from swift.config.devices import DEFAULT_ROLE, DeviceGroups
from swift.config.errors import SwiftError, UsageError
from swift.ray import context, environment, protocol, timeouts
from swift.ray.errors import GroupError
from swift.ray.lockstep.report import status_file
from swift.ray.lockstep.report.failure_report import write_failure
from swift.system.child_process import ChildProcess

log = logging.getLogger("swift.ray")

ENDED = "This worker's ranks have ended, by RayHelper.teardown() or an interrupt."
_NO_DNS = "[c10d] The hostname of the client socket cannot be retrieved"  # Torch says so since we allow it no DNS.


class ControllerLink:
    """Starts a controller. Closing the link, or dying, makes the controller end everything that it started.

    A thread reads the events of its own request, so it can hold up no other thread.
    """

    def __init__(self, job: protocol.JobSpec, gpus: Sequence[str] | None) -> None:
        self.closed = False
        self.released: list[int] = []
        self._cluster, self._owner = job.cluster, os.getpid()
        self._groups: DeviceGroups | None = None
        self._joining, self._reporting, self._closing = threading.Lock(), threading.Lock(), threading.RLock()
        self._thread = threading.local()
        self._idle: list[Connection] = []
        self._last_role = DEFAULT_ROLE
        self._run_folder: Path | None = None
        self._folder = environment.private_folder()
        self._controller = ChildProcess(
            "swift.ray.controller.main:main",
            str(self._folder),
            env=environment.for_controller(job.cluster, self._folder, gpus),
            log=self._folder / "controller.log",
            cwd=Path(__file__).parents[3],  # Ray adds it to the workers' path, so they find this package.
        )
        self._controller.connection.send(job)

    @property
    def last_role(self) -> str:
        """Returns the role of this thread's last request, or else of any thread's."""
        return getattr(self._thread, "role", self._last_role)

    def joined(self) -> DeviceGroups:
        """Waits until the controller is on the cluster."""
        try:
            with self._joining:
                self._groups = self._groups or self._wait_for_cluster()
                return self._groups
        except BaseException:
            self.close()
            raise

    def check_usable(self) -> None:
        if self.closed or os.getpid() != self._owner:
            raise SwiftError(ENDED)
        self.check_not_nested()

    def check_not_nested(self) -> None:
        if getattr(self._thread, "is_asking", False):
            raise SwiftError("A thread cannot start a step while it waits for another, as from on_message.")

    def ask(self, request: protocol.ControllerRequest) -> Any:
        self.check_usable()
        self._thread.is_asking, self._run_folder = True, request.folder
        self._thread.role = self._last_role = request.role
        try:
            self.joined()
            answer = self._exchange(request)
        except BaseException:
            self.close()  # An interrupt leaves the ranks in mid-step, and a running method cannot be cancelled.
            raise
        finally:
            self._thread.is_asking = False
        if isinstance(answer, GroupError) and request.folder is not None:
            try:
                with self._reporting:
                    write_failure(answer.diagnosis, request.folder)
            except OSError as error:  # A full disk may be the very failure that is being reported.
                log.warning("Could not write failure.json: %s", error)
        if isinstance(answer, SwiftError):
            raise answer
        return answer

    def notify(self, action: Literal["release", "signal", "interrupt"], number: int = 0) -> None:
        """Signal handlers and the garbage collector call this, so it takes no lock. One small write is atomic."""
        if not self.closed and os.getpid() == self._owner:
            with suppress(OSError):  # The next request says why the controller is gone.
                self._controller.connection.send((action, number))

    def release(self, keys: Sequence[int]) -> None:
        self.released += keys
        for key in keys:
            self.notify("release", key)

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._closing:  # A second caller waits too, so that no caller returns while ranks are alive.
            if self.closed:
                return
            self.closed = True
            self._controller.close(grace=3 * timeouts.STOP)
            shutil.rmtree(self._folder, ignore_errors=True)
            if self._run_folder is not None:
                # This is called from `finally` or at exit, so the exception on its way out is how the job ended.
                status_file.conclude(self._run_folder, sys.exception() or getattr(sys, "last_value", None))

    def _wait_for_cluster(self) -> DeviceGroups:
        connection, private = self._controller.connection, self._cluster.private
        if not connection.poll(timeouts.START if private else timeouts.JOIN):
            if private:
                raise SwiftError(f"Ray did not start within {timeouts.START:.0f} s.{self._controller.last_lines(8)}")
            raise UsageError(f"No Ray cluster answered at {self._cluster.address} within {timeouts.JOIN:.0f} s.")
        answer: DeviceGroups | SwiftError = self._io(connection.recv)
        if isinstance(answer, SwiftError):
            raise answer
        return answer

    def _exchange(self, request: protocol.ControllerRequest) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._io(Client, str(self._folder / protocol.REQUEST_SOCKET))
        self._io(connection.send, request)
        while True:
            match event := self._io(connection.recv):
                case protocol.RankMessage(rank, payload):
                    if context.current.on_message is not None:
                        context.current.on_message(rank, pickle.loads(payload))
                case protocol.RankOutput():
                    _show(event, request)
                case protocol.WarningText(text):
                    log.warning("%s", text)
                case _:  # This is the result, or an error.
                    self._idle.append(connection)
                    return event

    def _io(self, operation: Callable[..., Any], *arguments: object) -> Any:
        try:
            result = operation(*arguments)
        except (EOFError, ConnectionError, FileNotFoundError):
            if not self.closed:
                raise SwiftError(f"The connection to Ray was lost.{self._controller.last_lines(8)}") from None
        if self.closed:  # The controller may still report the death of ranks that it is ending for us.
            raise SwiftError(ENDED)
        return result


def _show(output: protocol.RankOutput, request: protocol.ControllerRequest) -> None:
    lines = output.text.replace("\r\n", "\n").strip("\r").replace("\r", "\n").removesuffix("\n").split("\n")
    stream = sys.stderr if output.stderr else sys.stdout
    role = "" if request.role == DEFAULT_ROLE else f"{request.role} "
    text = "".join(f"[{role}rank {output.rank}] {line}\n" for line in lines if _NO_DNS not in line)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError):  # Neither a closed pipe nor a full disk is a reason to end the job.
        print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)
    if isinstance(request, protocol.RunScript) and request.folder is not None:
        with suppress(OSError):
            (request.folder / "logs").mkdir(exist_ok=True)
            with open(request.folder / "logs" / f"rank-{output.rank}.log", "a", encoding="utf-8") as file:
                file.write(output.text)
