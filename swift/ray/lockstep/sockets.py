"""Notices transfers over sockets, which the kernel leaves out of a process's I/O counters.

Only connections that Python code opens are watched. Ray, the store and NCCL chatter over theirs even in a stuck job.
"""

import socket
from contextlib import suppress
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

_BYTE_COUNTS = slice(120, 136)  # Acknowledged and received, in Linux's `struct tcp_info`.


class Traffic:
    def __init__(self) -> None:
        self._counts: WeakKeyDictionary[socket.socket, bytes] = WeakKeyDictionary()

    def watch(self) -> None:
        connect = socket.socket.connect

        @wraps(connect)
        def wrapper(connection: socket.socket, address: Any) -> None:
            self._counts[connection] = b""
            connect(connection, address)

        if hasattr(socket, "TCP_INFO"):
            socket.socket.connect = wrapper  # type: ignore[method-assign, assignment]

    def flowed(self) -> bool:
        """Whether an open connection has carried bytes since the last call."""
        flowed = False
        for connection in filter(None, (reference() for reference in self._counts.keyrefs())):
            with suppress(OSError):  # It is closed, or is not TCP.
                counts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.stop)[_BYTE_COUNTS]
                flowed |= self._counts[connection] not in (b"", counts)
                self._counts[connection] = counts
        return flowed
