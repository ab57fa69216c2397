"""Node 0: it waits for the others, starts Ray's head, and tells them how the job ended."""

import ipaddress
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift.config.devices import DeviceGroup, DeviceGroups
from swift.config.errors import UsageError
from swift.config.nodes import NodePlan
from swift.ray import signals, timeouts
from swift.ray.errors import PlacementError
from swift.ray.launch import handshake
from swift.ray.launch.handshake import NodeConnection, NodeResources
from swift.ray.launch.ray_node import RayNode
from swift.ray.protocol import Cluster

logger = logging.getLogger(__name__)

_LOOPBACK_HEAD_IP = "127.0.0.2"  # Ray would replace 127.0.0.1 with the address that leads to the internet.


@dataclass
class _Member:
    ranks: int
    sees_us_at: str
    ready: bool = False
    told: bool = False
    heard: float = field(default_factory=time.monotonic)


class Head:
    def __init__(self, plan: NodePlan, resources: NodeResources, shared_folder: Path, timeout: float) -> None:
        self._plan, self._resources = plan, resources
        self._deadline, self._timeout = time.monotonic() + timeout, timeout
        self._members: dict[int, _Member] = {}
        self._refused: dict[int, str] = {}
        self._fatal: str | None = None
        self._address: tuple[str, int] | None = None
        self._end: dict[str, object] | None = None
        self._formed = False
        self._admitting = threading.Lock()
        with ExitStack() as stack:
            listener = stack.enter_context(_listen(plan.port))
            stack.callback(listener.shutdown, socket.SHUT_RDWR)  # Unlike a close, this wakes `accept`.
            self._token_file: str | None = None
            self._token = handshake.token_from_environment() or self._share_token(shared_folder, stack)
            self._stack = stack.pop_all()
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def form(self, roles: tuple[str, ...]) -> tuple[Cluster, DeviceGroups]:
        """Returns the cluster, and a group of all its nodes' ranks that serves `roles`."""
        self._await(lambda _: True, "arrive")
        routes = [member.sees_us_at for member in list(self._members.values())]
        ip = next((ip for ip in routes if not ipaddress.ip_address(ip).is_loopback), _LOOPBACK_HEAD_IP)
        node = self._stack.enter_context(closing(RayNode(0, self._resources, self._token, ip)))
        node.wait_until_ready()
        self._address, self._deadline = (ip, node.port), time.monotonic() + timeouts.START
        self._timeout = timeouts.START
        self._await(lambda member: member.ready, "start Ray")
        self._formed = True
        ranks = self._resources.ranks + sum(member.ranks for member in list(self._members.values()))
        group = DeviceGroup("default", self._resources.device, tuple(range(ranks)), roles)
        return node.cluster, DeviceGroups((group,))

    def announce_exit(self, code: int, text: str) -> None:
        """Tells the other nodes how the job ended. A job that fails at once waits for nodes that are still starting."""
        self._end = {"code": code, "text": text[:4000]}
        expected = {*(self._members if self._formed or code > 128 else self._others)} - {*self._refused}
        deadline = time.monotonic() + (timeouts.STOP if self._formed else timeouts.LATE_NODES)
        with self._stack:
            while time.monotonic() < deadline and expected - {n for n, m in list(self._members.items()) if m.told}:
                time.sleep(timeouts.POLL_INTERVAL)

    @property
    def _others(self) -> range:
        return range(1, self._plan.nodes)

    def _await(self, is_there: Callable[[_Member], bool], what: str) -> None:
        began = time.monotonic()
        next_notice = began + timeouts.PLACEMENT_NOTICE
        while absent := [n for n in self._others if not ((member := self._members.get(n)) and is_there(member))]:
            if self._fatal:
                break
            names = f"node{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"
            if (now := time.monotonic()) >= self._deadline:
                reasons = [self._refused[n] for n in absent if n in self._refused] or [
                    f"Start the same command on each node with its own NODE_RANK, check that it can reach port "
                    f"{self._plan.port} here, or wait longer with --placement_timeout."
                ]
                self._refused |= dict.fromkeys(absent, "")
                headline = f"{names.capitalize()} of {self._plan.nodes} did not {what} in {now - began:.0f} s."
                raise PlacementError("\n".join([headline, *reasons]))
            if now >= next_notice:
                logger.warning("Waiting for %s to %s (%.0f of %g s).", names, what, now - began, self._timeout)
                next_notice += 2 * timeouts.PLACEMENT_NOTICE
            time.sleep(timeouts.POLL_INTERVAL)
        if self._fatal:
            raise UsageError(self._fatal)

    def _share_token(self, folder: Path, stack: ExitStack) -> str:
        token, path = secrets.token_hex(32), folder / f"{handshake.TOKEN_FILE}{secrets.token_hex(8)}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                stack.callback(path.unlink, missing_ok=True)
                if not handshake.is_private(path):
                    raise UsageError(f"{folder} cannot keep a file private. Set RAY_AUTH_TOKEN on every node.")
                file.write(token)
        except OSError as error:
            raise UsageError(f"Cannot write to --output_dir {folder}: {error.strerror}.") from None
        self._token_file = path.name
        return token

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve_member, args=(listener.accept()[0],), daemon=True).start()

    def _serve_member(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, KeyError, TypeError), closing(NodeConnection(connection)) as line:
            challenge = secrets.token_hex(16)
            line.send(challenge=challenge, token_file=self._token_file)
            hello = line.receive(timeouts.HANDSHAKE)
            if not isinstance(rank := hello["rank"], int):
                return
            name = f"Node {rank} ({line.peer_ip})"
            if not handshake.proves(hello["proof"], self._token, "member", challenge):
                line.send(refused=self._reject(rank, name))
                return
            with self._admitting:
                if (problem := self._mismatch(rank, name, hello)) is None:
                    member = self._members[rank] = _Member(hello["ranks"], line.own_ip)
                    self._refused.pop(rank, None)
            line.send(proof=handshake.proof(self._token, "head", hello["challenge"]), refused=problem)
            if problem is not None:
                self._refused[rank], self._fatal = problem, problem
                return
            try:
                self._exchange_heartbeats(line, member, name)
            finally:
                if not member.told and self._members.get(rank) is member:
                    del self._members[rank]  # The same command, started again, may take its place.

    def _exchange_heartbeats(self, line: NodeConnection, member: _Member, name: str) -> None:
        passed_on = False
        while not member.told:
            heartbeat = line.receive(timeouts.NODE_LOST)
            member.ready, member.heard, end = heartbeat["ready"], time.monotonic(), self._end
            if heartbeat["problem"]:
                self._fatal = f"{name}: {heartbeat['problem']}"
            if heartbeat["signal"] and not passed_on and end is None:
                passed_on = True
                signals.pass_on(heartbeat["signal"])
            line.send(address=self._address, end=end)
            member.told = end is not None

    def _reject(self, rank: int, name: str) -> str:
        """A client without the token must not be able to end the job, so the real node still gets some time."""
        if self._token_file:
            why = "does not see node 0's output folder, which holds the job's token. Share that folder between them"
        else:
            why = "has a wrong token, or none. Give every node the same RAY_AUTH_TOKEN"
        if rank in self._others and rank not in self._members and self._address is None:
            self._refused[rank] = f"{name} {why}."
            self._deadline = min(self._deadline, time.monotonic() + timeouts.LATE_NODES)
        return f"{name} {why}."

    def _mismatch(self, rank: int, name: str, hello: dict[str, Any]) -> str | None:
        ours = {"NNODES": self._plan.nodes, "device": self._resources.device} | handshake.versions()
        for what, value in ours.items():
            if (theirs := hello["facts"].get(what)) != value:
                return f"{name} has {what} {theirs}, and node 0 has {value}. Make them the same."
        # A node that was switched off or cut off closes no connection, so its silence frees its place.
        if (holder := self._members.get(rank)) and time.monotonic() - holder.heard < timeouts.SILENT:
            return f"{name} has the same NODE_RANK as another node. Give each its own."
        if other := [flag for flag, digest in self._resources.flags.items() if hello["flags"].get(flag) != digest]:
            logger.warning("%s was given another --%s. Node 0's flags hold.", name, ", --".join(other))
        return None


def _listen(port: int) -> socket.socket:
    """Listens on every interface, as torchrun does: node 0 is often told 127.0.0.1, and the others its real address."""
    try:
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        return socket.create_server(("", port), backlog=4096)
    except OSError as error:
        advice = "Choose another, and check that only one node has NODE_RANK 0."
        raise UsageError(f"Cannot listen at MASTER_PORT {port}: {os.strerror(error.errno or 0)}. {advice}") from None
