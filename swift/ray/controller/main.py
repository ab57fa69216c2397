"""The process that is Ray's driver on the user's behalf.

Keeping Ray out of the user's process leaves that one its signal handlers, its HOME, its terminal and any Ray
connection of its own. It also lets the cluster start while the driver reads data, and it leaves a process that
cleans up after `kill -9`.
"""

import os
import shutil
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from swift.config.errors import SwiftError
from swift.ray import signals, timeouts
from swift.ray.lockstep.report.status_file import StatusWriter
from swift.ray.protocol import REQUEST_SOCKET, JobSpec
from swift.system import processes

if TYPE_CHECKING:
    from swift.ray.controller.group_manager import GroupManager


class Controller:
    """It serves each of the driver's connections in a thread, so that no request waits for another."""

    def __init__(self, control: Connection, folder: Path) -> None:
        self._control, self._driver, self._folder = control, os.getppid(), folder
        self._stopping = threading.Lock()
        self._manager: GroupManager | None = None
        self._private = True

    def serve(self) -> NoReturn:
        try:
            job: JobSpec = self._control.recv()
            self._private = job.cluster.private
            _in_thread(self._read_notifications)
            # Importing Ray takes a second, during which the driver must already be able to stop this process.
            from swift.ray.controller.cluster import connect
            from swift.ray.controller.group_manager import GroupManager

            groups = connect(job, self._folder)
            status = StatusWriter(self._driver, self._folder, groups.roles)
            self._manager = manager = GroupManager(job, groups, self._folder, status)
            listener = Listener(str(self._folder / REQUEST_SOCKET), backlog=128)
            _send(self._control, groups)
            while True:
                _in_thread(self._serve_requests, listener.accept(), manager)
        except Exception as error:
            _send(self._control, _as_swift_error(error))
        finally:
            self._stop()

    def _serve_requests(self, connection: Connection, manager: "GroupManager") -> None:
        with connection, suppress(EOFError, OSError):
            while True:
                request = connection.recv()
                try:
                    connection.send(manager.handle(request, partial(_send, connection)))
                except Exception as error:
                    connection.send(_as_swift_error(error))
                    if not isinstance(error, SwiftError):  # After a bug of ours, no group's state can be trusted.
                        self._stop()

    def _read_notifications(self) -> None:
        """Stops the controller when the driver closes the connection or dies."""
        try:
            with suppress(EOFError, OSError):
                while True:
                    match self._control.recv():
                        case "release", key if self._manager:
                            _in_thread(self._manager.release, key)
                        case "interrupt", _ if self._manager:
                            self._manager.interrupt()
                        case "signal", number if not (self._manager and self._manager.signal_scripts(number)):
                            break  # No script has started, so there is nothing to wait for.
        finally:
            self._stop()

    def _stop(self) -> NoReturn:
        with self._stopping:
            try:
                if self._manager is not None:
                    self._manager.status.stop()
                    if not self._private:
                        # Calls to a cluster that has gone away never return, hence the thread.
                        _in_thread(self._manager.close).join(2 * timeouts.STOP)
                processes.kill_descendants()
                shutil.rmtree(self._folder, ignore_errors=True)
            finally:
                # The process group is our own. It includes whatever a thread that is still starting Ray has launched.
                os.killpg(os.getpid(), signal.SIGKILL)
                os._exit(1)


def _in_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _send(connection: Connection, event: object) -> None:
    with suppress(OSError):  # The driver is gone, and another thread is already stopping.
        connection.send(event)


def _as_swift_error(error: Exception) -> SwiftError:
    return error if isinstance(error, SwiftError) else SwiftError(f"Ray's controller failed:\n{traceback.format_exc()}")


def main(control: Connection, folder: str) -> NoReturn:
    processes.adopt_orphans()
    signals.block_sigterm()
    Controller(control, Path(folder)).serve()
