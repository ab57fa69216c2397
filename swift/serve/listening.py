"""Runs an application on a socket, with timeouts for its clients."""

import resource
import socket
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from swift.serve.deadlines import ClientTimeouts, limit_send_buffers

_SHUTDOWN_TIMEOUT = 5.0  # Requests in flight get this many seconds to finish when the server is stopped.
_OPEN_FILES = 2**16


async def listen(app: web.Application, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Serves until it is cancelled. `on_ready` is given the server's URL."""
    timeouts = ClientTimeouts()
    app.middlewares.insert(0, timeouts.track)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_TIMEOUT)
    await runner.setup()
    try:
        _allow_more_connections()
        limit_send_buffers(listener)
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
