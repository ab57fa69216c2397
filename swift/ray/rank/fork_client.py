"""Ray starts this in place of a worker's Python. It has the node's fork server run the worker instead.

It is run by its path, and imports only what starts in milliseconds.
"""

import json
import os
import socket
import struct
import sys

STREAMS = (0, 1, 2)
_CREDENTIALS = struct.Struct("iII")  # These are a process, its user and its group.


def is_same_user(connection: socket.socket) -> bool:
    """An abstract socket leaves no file behind, and so has no permissions."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.getuid())


def main(name: str, *words: str) -> None:
    with socket.socket(socket.AF_UNIX) as server:
        if server.connect_ex(f"\0{name}") or not is_same_user(server):  # The worker starts as it would without one.
            os.execv(sys.executable, [sys.executable, *words])
        socket.send_fds(server, [b"\0"], STREAMS)
        server.sendall(json.dumps({"words": words, "cwd": os.getcwd(), "variables": dict(os.environ)}).encode())
        server.shutdown(socket.SHUT_WR)
        server.recv(1)  # The worker holds the other end for as long as it lives.


if __name__ == "__main__":
    main(*sys.argv[1:])
