"""Checks of addresses and network interfaces."""

import socket

import psutil

from swift.ray import timeouts


def interface_of(ip: str) -> str | None:
    if ip.startswith("127.") or ip == "::1":
        return "lo"
    return next((name for name, held in psutil.net_if_addrs().items() if ip in [one.address for one in held]), None)


def unreachable(address: str) -> str | None:
    """Why nothing answers at an address. Ray itself would retry for many minutes."""
    host, _, port = address.rpartition("://")[2].rstrip("/").rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        return "expected HOST:PORT"
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeouts.DIAL).close()
    except (OSError, UnicodeError) as error:
        return str(getattr(error, "strerror", None) or error).lower()
    return None
