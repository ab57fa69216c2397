"""The store at which ranks meet in `torch.distributed.init_process_group()`."""

import ctypes
import importlib
import itertools
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from swift.ray import timeouts
from swift.ray.environment import AGENT_STORE, LOOPBACK

Handler = Callable[..., Iterator[tuple[Any, int, int]]]


def listen(host: str, port: int) -> socket.socket:
    """Bind first and publish the port afterwards, so that nobody can take it in between."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def serve(listener: socket.socket) -> object:
    """Run the store on our socket for as long as the result lives.

    Rank 0's `init_process_group` then finds this server by its port and shares it. Left alone it would start
    its own, on every interface.
    """
    from torch._C._distributed_c10d import TCPStore

    host, port = listener.getsockname()[:2]
    with _without_dns():
        return TCPStore(
            host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
        )


def prepare(host: str, port: int, on_rendezvous: Callable[[], None]) -> None:
    """Configures this process's torch for the guard."""
    _isolate_rendezvous(host, port, on_rendezvous)
    # Only the guard enforces deadlines: torch's default would end a healthy wait, and blame the rank that waited.
    for module in ("torch.distributed", "torch.distributed.constants", "torch.distributed.distributed_c10d"):
        for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
            if getattr(sys.modules[module], name, None) is not None:
                setattr(sys.modules[module], name, timedelta(seconds=timeouts.TORCH))


def _isolate_rendezvous(host: str, port: int, on_rendezvous: Callable[[], None]) -> None:
    """Give each `init_process_group` at our store its own keys, and call `on_rendezvous` as any one begins.

    The store outlives `destroy_process_group`, and torch reuses its key names, so a second rendezvous would read
    the dead addresses of the first. `register_rendezvous_handler` refuses known schemes, hence the private table.
    """
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed import is_initialized

    def is_ours(url: str) -> bool:
        return os.environ.get("MASTER_PORT") == str(port) if url.startswith("env:") else f":{port}?" in url

    def separated(handler: Handler) -> Handler:
        def rendezvous(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
            on_the_side = is_initialized()  # Not all ranks need take part in such a rendezvous.
            if not on_the_side:
                on_rendezvous()
            ours = is_ours(url)
            with _served_by_rank_0() if not ours else _without_dns() if host == LOOPBACK else nullcontext():
                store, rank, world_size = next(handler(url, **options))
            if ours and not on_the_side:
                store = PrefixStore(f"rendezvous-{next(generations)}", store)
            yield store, rank, world_size

        return rendezvous

    generations = itertools.count()
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    for scheme in ("env", "tcp", "file"):
        handlers[scheme] = separated(handlers[scheme])


@contextmanager
def _served_by_rank_0() -> Iterator[None]:
    """A script chose its own address. Told that the launcher serves the store, torch would wait there for ever."""
    told = os.environ.pop(AGENT_STORE, None)
    try:
        yield
    finally:
        if told is not None:
            os.environ[AGENT_STORE] = told


class _Resolver(ctypes.Structure):
    """The start of `struct __res_state` in <resolv.h>."""

    _fields_ = (("retrans", ctypes.c_int), ("retry", ctypes.c_int))


@contextmanager
def _without_dns() -> Iterator[None]:
    """Allow this thread no attempt at a name server.

    A store's client looks up the name of ::ffff:127.0.0.1 for its log lines. No hosts file lists that, so the
    question would leave the machine, and wait out a timeout where nobody answers.
    """
    try:
        libc = ctypes.CDLL("libc.so.6")
        initialize, state = libc["__res_init"], libc["__res_state"]
    except (OSError, AttributeError):
        yield
        return
    initialize()
    state.restype = ctypes.POINTER(_Resolver)
    resolver = state().contents
    attempts, resolver.retry = resolver.retry, 0
    try:
        yield
    finally:
        resolver.retry = attempts
