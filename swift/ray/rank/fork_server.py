"""A process that has imported the ranks' libraries and holds no device. A node's ranks start as its forks."""

import ctypes
import gc
import importlib
import json
import os
import pkgutil
import runpy
import shlex
import signal
import socket
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait

from swift.config.errors import first_line
from swift.ray import environment, timeouts
from swift.ray.protocol import DriverEnvironment
from swift.ray.rank import fork_client
from swift.system.child_process import ChildProcess

_CUDA_ERROR_NOT_INITIALIZED = 3


@dataclass(frozen=True)
class Preload:
    """`names` are modules to import, or functions to call as "module:name". Libraries read `variables` as they load."""

    names: tuple[str, ...]
    driver_env: DriverEnvironment
    variables: dict[str, str]


@dataclass(frozen=True)
class ServerState:
    command: str | None = None  # This is Ray's `py_executable` for a worker that is to be a fork.
    problem: str | None = None


class ForkServerHost:
    """The actor that owns a node's fork server. It cannot be the server itself, since Ray's workers have threads."""

    def __init__(self) -> None:
        self._server: ChildProcess | None = None
        self._preload: Preload | None = None
        self._state = ServerState()

    def ensure(self, preload: Preload) -> ServerState:
        """Replaces a server that has died, or that imported its libraries with other variables."""
        has_died = self._state.command and self._server and self._server.exit_code is not None
        if preload != self._preload or has_died:
            self.close()
            self._preload, self._state = preload, self._start(preload)
            if not self._state.command:
                self.close()
        return self._state

    def close(self) -> None:
        if self._server is not None:
            self._server.close(grace=timeouts.POLL_INTERVAL, with_descendants=False)

    def _start(self, preload: Preload) -> ServerState:
        if sys.platform != "linux":
            return ServerState(problem="only Linux can fork these libraries safely")
        name, seed = f"swift-forks-{uuid.uuid4().hex}", environment.hash_seed(preload.variables)
        self._server = server = ChildProcess(f"{__name__}:serve", name, env=os.environ | {"PYTHONHASHSEED": seed})
        try:
            server.connection.send(preload)
            if not server.connection.poll(timeouts.PRELOAD):
                return ServerState(problem=f"the imports took more than {timeouts.PRELOAD:.0f} s")
            imported, problem = server.connection.recv()
        except (EOFError, OSError):
            return ServerState(problem="the fork server died while importing")
        if problem:  # The libraries before the faulty one still save time.
            self.close()
            fewer = self._start(replace(preload, names=imported)) if imported else ServerState()
            return replace(fewer, problem=problem)
        return ServerState(shlex.join([sys.executable, "-I", "-S", fork_client.__file__, name]))


def serve(host: Connection, name: str) -> None:
    """Forks a Ray worker for each client, until the host is gone."""
    preload: Preload = host.recv()
    gc.disable()
    importlib.import_module("swift.ray.rank.actor")  # This comes first, since Ray must not see a rank's variables.
    # Without this variable, asking torch whether there is a GPU would initialize CUDA.
    environment.apply(preload.driver_env, preload.variables | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
    before = dict(os.environ)
    for index, library in enumerate(preload.names):
        if problem := _import(library):
            host.send((preload.names[:index], problem))
            return
    set_by_libraries = dict(os.environ.items() - before.items())
    gc.freeze()  # A collection in a fork would otherwise write to, and so copy, all the pages that it shares.
    gc.enable()
    sys.stdout.flush()

    listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps a dead rank, which the monitor waits for.
    host.send((preload.names, None))
    while host not in wait([host, listener]):
        client, _ = listener.accept()
        with client:
            if fork_client.is_same_user(client) and os.fork() == 0:
                listener.close()
                host.close()
                _become_worker(client, set_by_libraries)
                return
    os._exit(0)  # Unloading torch would take a second.


def _import(name: str) -> str | None:
    """Returns why a fork could not use the library."""
    try:
        found = pkgutil.resolve_name(name)
        if ":" in name:
            found()
    except Exception as error:
        return f"{name} raised {type(error).__name__}: {first_line(error).rstrip('.')}"
    return f"{name} initializes CUDA as it is imported" if _cuda_is_initialized() else None


def _cuda_is_initialized() -> bool:
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
    return False


def _become_worker(client: socket.socket, set_by_libraries: dict[str, str]) -> None:
    os.setsid()  # Ray kills a dead worker's whole process group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, _, _ = socket.recv_fds(client, 1, len(fork_client.STREAMS))
    for descriptor, stream in zip(descriptors, fork_client.STREAMS, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    with client.makefile("rb") as file:
        request = json.load(file)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["variables"] | set_by_libraries)
    sys.argv = request["words"]
    runpy.run_path(sys.argv[0], run_name="__main__")
