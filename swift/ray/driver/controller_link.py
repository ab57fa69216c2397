"""The driver's line to its controller, the child process that talks to Ray on its behalf."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from swift.config.devices import DeviceGroups
from swift.config.errors import SwiftError, UsageError
from swift.ray import context, environment, timeouts
from swift.ray.errors import GroupError
from swift.ray.lockstep.report import status_file
from swift.ray.lockstep.report.failure_report import write_failure
from swift.ray.protocol import (
    ControllerRequest,
    JobSpec,
    RankMessage,
    RankOutput,
    ReleaseInstance,
    RequestResult,
    RunScript,
    SignalScript,
    WarningText,
)
from swift.system import processes

log = logging.getLogger("swift.ray")

# Not `-m`: Ray would put the module's folder on every worker's path.
_CONTROLLER = "from swift.ray.controller.main import main; main()"
_NO_DNS = "[c10d] The hostname of the client socket cannot be retrieved"  # Because we allow it no name server.


class ControllerLink:
    """Starts a controller. Closing the link, or dying, makes the controller end everything that it started."""

    def __init__(self, job: JobSpec, gpus: Sequence[str] | None) -> None:
        self.closed = False
        self._job = job
        self._groups: DeviceGroups | None = None
        self._owner = os.getpid()
        self._turn = threading.RLock()  # Steps never overlap, whichever threads call them.
        self._asking = False
        self._run_folder: Path | None = None
        self._released: list[int] = []
        self._folder = environment.private_folder()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        theirs.setblocking(True)
        self._connection = Connection(os.dup(self._socket.fileno()))
        with theirs, open(self._folder / "controller.log", "wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CONTROLLER, str(theirs.fileno()), str(self._owner), str(self._folder)],
                env=environment.for_controller(job.cluster, self._folder, gpus),
                cwd=Path(__file__).parents[3],  # Ray adds it to the workers' path, so they find this package.
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # A terminal's Ctrl-C must reach the driver alone.
            )
        self._connection.send(job)

    def joined(self) -> DeviceGroups:
        """Wait until the controller is on the cluster."""
        if self._groups is None:
            try:
                cluster = self._job.cluster
                if not self._connection.poll(timeouts.START if cluster.private else timeouts.JOIN):
                    if cluster.private:
                        raise SwiftError(f"Ray did not start within {timeouts.START:.0f} s.{self._log_tail()}")
                    raise UsageError(f"No Ray cluster answered at {cluster.address} within {timeouts.JOIN:.0f} s.")
                answer = self._read_answer()
                if isinstance(answer, SwiftError):
                    raise answer
                self._groups = answer.value
            except BaseException:
                self.close()
                raise
        assert self._groups is not None
        return self._groups

    def ask(self, request: ControllerRequest) -> Any:
        with self._turn:
            if self.closed or os.getpid() != self._owner:
                raise SwiftError("This worker's ranks have ended, by RayHelper.teardown() or an interrupt.")
            if self._asking:
                raise SwiftError("A step cannot start while another is running, as from on_message.")
            self._asking, self._run_folder = True, request.folder
            try:
                self.joined()
                self._send(request)
                answer = self._read_answer(copy_to=request.folder if isinstance(request, RunScript) else None)
            except BaseException:
                self.close()  # An interrupt leaves the ranks in mid-step, and a running method cannot be cancelled.
                raise
            finally:
                self._asking = False
            self.release(())
        if isinstance(answer, GroupError) and request.folder is not None:
            try:
                write_failure(answer.diagnosis, request.folder)
            except OSError as error:  # A full disk may be the very failure that is being reported.
                log.warning("Could not write failure.json: %s", error)
            status_file.conclude(request.folder, answer)
        if isinstance(answer, SwiftError):
            raise answer
        return answer.value

    def relay(self, number: int) -> None:
        """Pass a signal to the running script. A signal handler calls this, while `ask` waits."""
        self._send(SignalScript(number))

    def interrupt(self) -> None:
        """By a signal, since the handler that calls this may have cut into a message."""
        if self._groups is not None and not self.closed:
            self._process.send_signal(signal.SIGUSR1)

    def release(self, keys: Sequence[int]) -> None:
        """End these groups, now or after the running step. The garbage collector calls this, so it cannot wait."""
        self._released.extend(keys)
        if os.getpid() != self._owner or not self._turn.acquire(blocking=False):
            return
        try:
            while self._released and not self._asking and not self.closed:
                self._send(ReleaseInstance(self._released.pop()))
        finally:
            self._turn.release()

    def close(self) -> None:
        if self.closed or os.getpid() != self._owner:
            return
        self.closed = True
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Unlike a close, this works while forked children hold a copy.
        try:
            self._process.wait(3 * timeouts.STOP)
        except subprocess.TimeoutExpired:
            controller = psutil.Process(self._process.pid)
            processes.kill([*processes.descendants(controller), controller])
            self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._run_folder is not None:
            # We are called from `finally` or at exit, so the exception on its way out is how the job ended.
            status_file.conclude(self._run_folder, sys.exception() or getattr(sys, "last_value", None))

    def _send(self, request: ControllerRequest | ReleaseInstance | SignalScript) -> None:
        with suppress(ConnectionError):  # The next read says why the controller is gone.
            self._connection.send(request)

    def _read_answer(self, copy_to: Path | None = None) -> RequestResult | SwiftError:
        while True:
            try:
                event = self._connection.recv()
            except (EOFError, ConnectionError):
                if self.closed:
                    raise SwiftError("RayHelper.teardown() ended the ranks during a step.") from None
                raise SwiftError(f"The connection to Ray was lost.{self._log_tail()}") from None
            match event:
                case RankMessage(rank, payload):
                    context.deliver(rank, payload)
                case RankOutput():
                    _show(event, copy_to)
                case WarningText(text):
                    log.warning("%s", text)
                case RequestResult() | SwiftError():
                    return event

    def _log_tail(self) -> str:
        lines = processes.tail(self._folder / "controller.log").splitlines()[-8:]
        return "".join(f"\n  {line[:200]}" for line in lines)


def _show(output: RankOutput, copy_to: Path | None) -> None:
    lines = output.text.replace("\r\n", "\n").strip("\r").replace("\r", "\n").removesuffix("\n").split("\n")
    stream = sys.stderr if output.stderr else sys.stdout
    text = "".join(f"[rank {output.rank}] {line}\n" for line in lines if _NO_DNS not in line)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError):  # Neither a closed pipe nor a full disk is a reason to end the job.
        print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)
    if copy_to is not None:
        with suppress(OSError):
            (copy_to / "logs").mkdir(exist_ok=True)
            with open(copy_to / "logs" / f"rank-{output.rank}.log", "a", encoding="utf-8") as file:
                file.write(output.text)
