"""A node other than 0: it adds its devices to the job's cluster, and ends as the job does."""

import ipaddress
import logging
import secrets
import socket
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from swift.config.errors import EndedElsewhereError, SwiftError, UsageError
from swift.config.nodes import NodePlan
from swift.ray import signals, timeouts
from swift.ray.errors import PlacementError
from swift.ray.launch import handshake
from swift.ray.launch.handshake import NodeConnection, NodeResources
from swift.ray.launch.ray_node import RayNode

logger = logging.getLogger(__name__)


def serve(plan: NodePlan, resources: NodeResources, shared_folder: Path, timeout: float) -> None:
    """Returns if the job succeeded."""
    line, greeting = _call(plan, timeout)
    with closing(line):
        try:
            token = _authenticate(line, greeting, plan, resources, shared_folder)
            logger.warning("Node %d has joined the job. Its progress is shown on node 0.", plan.rank)
            end = _run_node(line, plan, resources, token)
        except OSError as error:
            why = f"it gave no answer for {timeouts.NODE_LOST:.0f} s" if isinstance(error, TimeoutError) else error
            raise SwiftError(f"Node {plan.rank} lost node 0 ({plan.master}), which drives the job: {why}.") from None
    if end["code"]:
        raise EndedElsewhereError(end["code"], end["text"])


def _call(plan: NodePlan, timeout: float) -> tuple[NodeConnection, dict[str, Any]]:
    deadline = time.monotonic() + timeout
    while True:
        try:
            line = NodeConnection(socket.create_connection((plan.master, plan.port), timeouts.DIAL))
            try:
                return line, line.receive(timeouts.HANDSHAKE)
            except OSError:
                line.close()
                raise
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                raise PlacementError(
                    f"Node 0 did not answer at {plan.master}:{plan.port} in {timeout:g} s: "
                    f"{getattr(error, 'strerror', None) or error}.\n"
                    "Check MASTER_ADDR and MASTER_PORT, or wait longer with --placement_timeout."
                ) from None
        time.sleep(timeouts.NODE_HEARTBEAT)


def _authenticate(
    line: NodeConnection, greeting: dict[str, Any], plan: NodePlan, resources: NodeResources, folder: Path
) -> str:
    name = greeting.get("token_file")
    token = (_shared_token(folder, str(name)) if name else handshake.token_from_environment()) or secrets.token_hex()
    challenge, proof = secrets.token_hex(16), handshake.proof(token, "member", greeting.get("challenge"))
    facts = {"NNODES": plan.nodes, "device": resources.device} | handshake.versions()
    offer = {"ranks": resources.ranks, "facts": facts, "flags": resources.flags}
    line.send(rank=plan.rank, proof=proof, challenge=challenge, **offer)
    answer = line.receive(timeouts.NODE_LOST)
    if refusal := answer.get("refused"):
        raise UsageError("".join(filter(str.isprintable, str(refusal)[:400])))
    if not handshake.proves(answer.get("proof"), token, "head", challenge):
        raise UsageError(f"What answers at {plan.master}:{plan.port} does not know the job's token.")
    return token


def _shared_token(folder: Path, name: str) -> str | None:
    """A network file system may take a moment to show a new file."""
    deadline = time.monotonic() + timeouts.DIAL
    while name.startswith(handshake.TOKEN_FILE) and "/" not in name and time.monotonic() < deadline:
        with suppress(OSError, ValueError):
            if handshake.is_private(folder / name) and (token := (folder / name).read_text()):
                return token
        time.sleep(timeouts.NODE_HEARTBEAT)
    return None


def _run_node(line: NodeConnection, plan: NodePlan, resources: NodeResources, token: str) -> dict[str, Any]:
    """A signal is node 0's to act on: it saves, and then tells every node to exit."""
    node: RayNode | None = None
    try:
        with signals.deferring_signals(lambda _: None) as stop:
            while True:
                state = node.state() if node else "absent"
                problem = node.startup_error() if node and state == "failed" else None
                line.send(ready=state == "ready", problem=problem, signal=stop.number)
                heartbeat = line.receive(timeouts.NODE_LOST)
                if heartbeat["end"]:
                    stop.withdraw()
                    return dict(heartbeat["end"])
                if node and state == "gone":  # Ray drops a node that was cut off for long, even if it comes back.
                    node.close()
                    node = None
                if node is None and heartbeat["address"]:
                    ip, port = heartbeat["address"]
                    own_ip = ip if ipaddress.ip_address(line.own_ip).is_loopback else line.own_ip
                    node = RayNode(plan.rank, resources, token, own_ip, head=(ip, port))
                time.sleep(timeouts.NODE_HEARTBEAT)
    finally:
        if node is not None:
            node.close()
