"""Runs an application on a socket, and disconnects clients that stall. An engine's time counts against no timeout."""

import asyncio
import resource
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

STALL_TIMEOUT = 30.0  # A client has this many seconds to send its headers, and to read more of a reply that is waiting.
BODY_TIMEOUT = 45.0
_CHECKS_PER_TIMEOUT = 30
_SEND_BUFFER_BYTES = 2**15
_SHUTDOWN_TIMEOUT = 5.0  # Requests in flight get this many seconds to finish when the server is stopped.
_OPEN_FILES = 2**16


@dataclass
class _Connection:
    is_handled: bool = False
    unsent_bytes: int = 0
    stalled_checks: int = 0  # It counts checks, not seconds, so a server's pause is not held against clients.


class ClientTimeouts:
    """aiohttp has no timeout for a write, and only its recent releases have one for a connection's first headers."""

    def __init__(self) -> None:
        self._connections: dict[asyncio.Transport, _Connection] = {}

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.transport is None:
            return await handler(request)
        connection = self._connections.setdefault(request.transport, _Connection())
        connection.is_handled = True
        try:
            return await handler(request)
        finally:
            connection.is_handled, connection.stalled_checks = False, 0

    async def enforce(self, server: web.Server) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(STALL_TIMEOUT / _CHECKS_PER_TIMEOUT)
            for handler in server.connections:
                if handler.transport is not None:
                    self._connections.setdefault(handler.transport, _Connection())
            for transport, connection in list(self._connections.items()):
                self._check(transport, connection)

    def _check(self, transport: asyncio.Transport, connection: _Connection) -> None:
        unsent = transport.get_write_buffer_size()
        is_healthy = unsent < connection.unsent_bytes or (connection.is_handled and not unsent)
        connection.unsent_bytes = unsent
        connection.stalled_checks = 0 if is_healthy else connection.stalled_checks + 1
        if transport.is_closing() and not unsent:
            del self._connections[transport]
        elif connection.stalled_checks > _CHECKS_PER_TIMEOUT:
            if unsent:  # A plain close would leave the kernel waiting to deliver the rest.
                with suppress(OSError):
                    client = transport.get_extra_info("socket")
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            transport.abort()  # This cancels the handler, which frees its places in the engine and the queue.


async def read_body(request: web.Request) -> bytes:
    if (request.content_length or 0) > request.client_max_size:
        raise web.HTTPRequestEntityTooLarge(request.client_max_size, request.content_length or 0)
    try:
        return await asyncio.wait_for(request.read(), BODY_TIMEOUT)
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"The body did not arrive within {BODY_TIMEOUT:g} s.") from None


async def listen(app: web.Application, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Serves until it is cancelled. `on_ready` is given the server's URL."""
    timeouts = ClientTimeouts()
    app.middlewares.insert(0, timeouts.track)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_TIMEOUT)
    await runner.setup()
    try:
        _allow_more_connections()
        # The kernel would otherwise take megabytes for a client that reads nothing, and hide that it has stalled.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        await (site := web.SockSite(runner, listener, backlog=1024)).start()
        on_ready(site.name)
        assert runner.server is not None
        await timeouts.enforce(runner.server)
    finally:
        await runner.cleanup()


def _allow_more_connections() -> None:
    """Under the usual limit of 1,024 open files, that many stalled clients would keep all others out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
