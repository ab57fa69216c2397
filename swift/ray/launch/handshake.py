"""What nodes say to each other at MASTER_PORT: lines of JSON, after each side has shown that it knows the token."""

import hmac
import json
import os
import platform
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from swift.config.devices import Device
from swift.config.errors import UsageError

TOKEN_FILE = ".swift-token-"
_LONGEST_LINE = 1 << 16


@dataclass(frozen=True)
class NodeResources:
    ranks: int
    gpus: tuple[str, ...]
    flags: Mapping[str, str]  # Each flag has a digest here, to tell whether the nodes' commands are the same.

    @property
    def device(self) -> Device:
        return "GPU" if self.gpus else "CPU"


class NodeConnection:
    """Sends and receives lines of JSON. Any failure, a malformed line included, is an OSError."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._reader = connection, connection.makefile("rb")
        self.own_ip = str(connection.getsockname()[0]).removeprefix("::ffff:")
        self.peer_ip = str(connection.getpeername()[0]).removeprefix("::ffff:")

    def send(self, **message: object) -> None:
        self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout: float) -> dict[str, Any]:
        self._connection.settimeout(timeout)
        if not (text := self._reader.readline(_LONGEST_LINE)):
            raise ConnectionError("it closed the connection")
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError, RecursionError):
            raise ConnectionError("another program answers there") from None

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


def proof(token: str, speaker: str, challenge: object) -> str:
    return hmac.new(token.encode(), f"{speaker} {challenge}".encode(errors="replace"), "sha256").hexdigest()


def proves(claim: object, token: str, speaker: str, challenge: object) -> bool:
    return hmac.compare_digest(ascii(claim), ascii(proof(token, speaker, challenge)))


def token_from_environment() -> str | None:
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    if not (path := os.environ.get("RAY_AUTH_TOKEN_PATH")):
        return None
    try:
        return Path(path).read_text().strip() or None
    except OSError as error:
        raise UsageError(f"Cannot read RAY_AUTH_TOKEN_PATH {path}: {error.strerror}.") from None


def is_private(path: Path) -> bool:
    return not path.stat().st_mode & 0o077


def versions() -> dict[str, str]:
    """Returns the versions that must agree between nodes before Ray can start."""
    return {"Python": platform.python_version()} | {name: version(name) for name in ("swift-lockstep", "ray")}
