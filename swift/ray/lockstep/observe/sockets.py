"""Notices transfers over sockets, which the kernel leaves out of a process's I/O counters.

Only connections that Python code opens are watched. Ray, the store and NCCL chatter over theirs even in a stuck job.
"""

import socket
import threading
from contextlib import suppress
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

_BYTE_COUNTS = slice(120, 136)  # These count the bytes acknowledged and received in Linux's `struct tcp_info`.


class Traffic:
    def __init__(self) -> None:
        self._connections: WeakKeyDictionary[socket.socket, tuple[threading.Thread, bytes]] = WeakKeyDictionary()

    def watch(self) -> None:
        connect = socket.socket.connect

        @wraps(connect)
        def wrapper(connection: socket.socket, address: Any) -> None:
            self._connections[connection] = threading.current_thread(), b""
            connect(connection, address)

        if hasattr(socket, "TCP_INFO"):
            socket.socket.connect = wrapper  # type: ignore[method-assign, assignment]

    def flowing(self) -> list[tuple[socket.socket, threading.Thread]]:
        """Returns the connections that have carried bytes since the last call, with the threads that opened them."""
        found = []
        for connection in filter(None, (reference() for reference in self._connections.keyrefs())):
            with suppress(OSError):  # It is closed, or is not TCP.
                counts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.stop)[_BYTE_COUNTS]
                opener, before = self._connections[connection]
                self._connections[connection] = opener, counts
                if before not in (b"", counts):
                    found.append((connection, opener))
        return found
