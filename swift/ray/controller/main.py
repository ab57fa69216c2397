"""The process that is Ray's driver on the user's behalf.

Keeping Ray out of the user's process leaves that one its signal handlers, its HOME, its terminal and any Ray
connection of its own. It also lets the cluster start while the driver reads data, and leaves someone to clean
up after `kill -9`.
"""

import os
import queue
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from swift.config.errors import SwiftError
from swift.ray import signals, timeouts
from swift.ray.lockstep.report.status_file import StatusWriter
from swift.ray.protocol import (
    AbortGroup,
    BuildInstance,
    ControllerEvent,
    ControllerRequest,
    JobSpec,
    Regroup,
    ReleaseInstance,
    RequestResult,
    RunScript,
    RunStep,
    SignalScript,
)
from swift.system import processes

if TYPE_CHECKING:
    from swift.ray.controller.device_groups import GroupManager


class Controller:
    def __init__(self, connection: Connection, driver: int, folder: Path) -> None:
        self._connection, self._driver, self._folder = connection, driver, folder
        self._requests: queue.SimpleQueue[ControllerRequest | ReleaseInstance] = queue.SimpleQueue()
        self._stopping = threading.Lock()
        self._fleet: GroupManager | None = None
        self._private = True

    def serve(self) -> NoReturn:
        try:
            job: JobSpec = self._connection.recv()
            self._private = job.cluster.private
            threading.Thread(target=self._read_requests, daemon=True).start()
            threading.Thread(target=self._watch_driver, daemon=True).start()
            self._serve(job)
        except SwiftError as error:
            self._emit(error)
        except Exception:
            self._emit(SwiftError(f"Ray's controller failed:\n{traceback.format_exc()}"))
        finally:
            self._stop()

    def _serve(self, job: JobSpec) -> NoReturn:
        # Importing Ray takes a second, during which the driver must already be able to stop us.
        from swift.ray.controller.cluster import connect
        from swift.ray.controller.device_groups import GroupManager

        groups = connect(job, self._folder)
        self._fleet = fleet = GroupManager(
            job, groups, self._folder, self._emit, StatusWriter(self._driver, self._folder)
        )
        signal.signal(signal.SIGUSR1, lambda *_: fleet.interrupt())
        self._emit(RequestResult(groups))
        if job.cluster.private and job.start_ahead:
            self._fleet.start_ahead()
        while True:
            try:
                match self._requests.get():
                    case BuildInstance() as build:
                        self._fleet.build(build)
                        self._emit(RequestResult(None))
                    case RunStep() as run:
                        self._emit(RequestResult(self._fleet.run(run)))
                    case RunScript() as launch:
                        self._fleet.launch(launch)
                        self._emit(RequestResult(None))
                    case AbortGroup(diagnosis):
                        self._fleet.abort(diagnosis)
                    case Regroup(name, at_least):
                        self._emit(RequestResult(self._fleet.regroup(name, at_least)))
                    case ReleaseInstance(key):
                        self._fleet.release(key)
            except SwiftError as error:
                self._emit(error)

    def _emit(self, event: ControllerEvent | RequestResult | SwiftError) -> None:
        with suppress(OSError):  # The driver is gone, and another thread is already stopping.
            self._connection.send(event)

    def _read_requests(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    request = self._connection.recv()
                    if not isinstance(request, SignalScript):
                        self._requests.put(request)
                    elif self._fleet is None or not self._fleet.stop_script(request.signal):
                        break  # No script has started, so there is nothing to wait for.
        finally:
            self._stop()

    def _watch_driver(self) -> None:
        """A dead driver's forked children may hold the socket open, so its end of file is not enough."""
        while os.getppid() == self._driver:
            time.sleep(timeouts.POLL_INTERVAL)
        self._stop()

    def _stop(self) -> NoReturn:
        with self._stopping:
            try:
                if self._fleet is not None and not self._private:
                    # In a thread, because calls to a cluster that has gone away never return.
                    leaving = threading.Thread(target=self._fleet.close, daemon=True)
                    leaving.start()
                    leaving.join(2 * timeouts.STOP)
                processes.kill_descendants()
                shutil.rmtree(self._folder, ignore_errors=True)
            finally:
                # Our own session: it takes along whatever the main thread, still starting Ray, has just launched.
                os.killpg(os.getpid(), signal.SIGKILL)
                os._exit(1)


def main() -> NoReturn:
    descriptor, driver, folder = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    processes.adopt_orphans()
    signals.block_sigterm()
    Controller(Connection(int(descriptor)), int(driver), Path(folder)).serve()
