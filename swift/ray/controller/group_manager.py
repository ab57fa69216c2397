"""All of a job's groups of ranks. Requests for different groups run at the same time, each in its own thread."""

import itertools
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar
from weakref import WeakSet

import ray

from swift.config.devices import DEFAULT_ROLE, DeviceGroup, DeviceGroups
from swift.ray import protocol, timeouts
from swift.ray.controller.fork_servers import ForkServers
from swift.ray.controller.host_memory import HostMemory
from swift.ray.controller.placement import Emit, Reservations
from swift.ray.controller.rank_group import RankGroup
from swift.ray.controller.script_group import ScriptGroup
from swift.ray.controller.standby import Standby
from swift.ray.errors import GroupError, LockstepError, error_for
from swift.ray.lockstep.report.status_file import StatusWriter
from swift.ray.rank.actor import Construct, Invoke

Group = TypeVar("Group", bound=RankGroup)


class GroupManager:
    def __init__(self, job: protocol.JobSpec, groups: DeviceGroups, folder: Path, status: StatusWriter) -> None:
        self.status = status
        self._job, self._wanted, self._folder = job, groups, folder
        self._reservations = Reservations(job, groups)
        self._memory = {role: HostMemory(job.cluster.private) for role in groups.roles}
        self._lock = threading.Lock()
        self._all: WeakSet[RankGroup] = WeakSet()
        self._instances: dict[int, RankGroup] = {}
        self._latest: dict[str, RankGroup] = {}  # Each role's last request went to this group.
        warm = [group.name for group in groups.groups if job.options.preload and DEFAULT_ROLE in group.workers]
        self._servers = {name: ForkServers(job) for name in warm}
        self._warned: set[str] = set()
        self._is_closing = False
        # Ranks for the first instance on each device group start now, while the driver is still busy.
        ahead = job.cluster.private and job.options.start_ahead
        self._standby = {group.name: Standby(partial(self._start_standby, group)) for group in groups.groups if ahead}

    def handle(self, request: protocol.ControllerRequest, emit: Emit) -> object:
        role, several = request.role, len(self._wanted.roles) > 1

        def emit_with_role(event: protocol.ControllerEvent) -> None:
            if several and isinstance(event, protocol.WarningText):
                event = protocol.WarningText(f"Role {role!r}: {event.text}")
            emit(event)

        try:
            match request:
                case protocol.BuildInstance():
                    self._build(request, emit_with_role)
                case protocol.RunStep():
                    return self._run_step(request, emit_with_role)
                case protocol.RunScript():
                    self._run_script(request, emit_with_role)
                case protocol.Regroup():
                    return self._regroup(request, emit)
                case protocol.HoldMemory():
                    return self._memory[role].hold(self._latest[role].rank_nodes, request.count)
                case protocol.AbortGroup():
                    self._abort(request)
        except GroupError as error:
            if error.diagnosis.role is not None:  # This instance had failed before, and that was reported then.
                raise
            self._fail(request, error_for(replace(error.diagnosis, role=role, names_role=several)))
        return None

    def release(self, key: int) -> None:
        if group := self._instances.get(key):
            with group.turn:
                if not group.closed:
                    self.status.end([role for role in group.roles if self._latest.get(role) is group], None)
                group.close()
                self._instances.pop(key, None)  # This comes last, so that a build waits for a release under way.

    def interrupt(self) -> None:
        for group in list(self._instances.values()):
            group.interrupted = True

    def signal_scripts(self, number: int) -> bool:
        """Returns whether a script was there to take the signal."""
        scripts = [group for group in self._open_groups() if isinstance(group, ScriptGroup) and group.started]
        for group in scripts:
            group.stop_signal = number
        return bool(scripts)

    def close(self) -> None:
        """Leaves a cluster that goes on without this job."""
        self._is_closing = True
        for group in self._open_groups():
            group.close()
        for servers in self._servers.values():
            servers.close()
        with suppress(Exception):  # Ray also removes a finished job's placement groups, only later.
            self._reservations.close()
        ray.shutdown()

    def _build(self, request: protocol.BuildInstance, emit: Emit) -> None:
        for key in request.released:
            self.release(key)
        devices, group = self._wanted.group_of(request.role), None
        if standby := self._standby.pop(devices.name, None):
            group = standby.take(partial(self._reservations.bundles, devices, emit))
        group = group or self._new_group(RankGroup, devices)
        with self._lock:
            group.roles, group.log_prefix = request.roles, self._log_prefix(devices, request.roles)
            self._instances[request.key] = group
        with group.turn:
            self._assign(group, request, emit)
            if not group.started:
                group.start(self._reservations, servers=self._servers.get(devices.name))
            if (warning := group.forks.warning) and warning not in self._warned:
                self._warned.add(warning)
                emit(protocol.WarningText(warning))
            if group.forks.by_node:
                with self._lock:
                    if devices.name not in self._standby:
                        start = partial(self._start_standby, devices)
                        self._standby[devices.name] = Standby(start, timeouts.STANDBY_DELAY)
            each = group.variables(request.driver_env)
            work = [Construct(request.payload, request.roles, request.driver_env, variables) for variables in each]
            group.step("__init__", work, request.folder)

    def _run_step(self, request: protocol.RunStep, emit: Emit) -> list[bytes]:
        group, keep_all = self._instances[request.key], not request.first_result_only
        work = [Invoke(one, request.address, keep_all or rank == 0) for rank, one in enumerate(request.payloads)]
        with group.turn:
            if group.failure is not None:
                raise group.failure
            self._assign(group, request, emit)
            return group.step(request.name, work, request.folder, request.alone)

    def _run_script(self, request: protocol.RunScript, emit: Emit) -> None:
        group = self._new_group(ScriptGroup, self._wanted.group_of(request.role))
        group.roles = (request.role,)
        self._assign(group, request, emit)
        try:
            group.start(self._reservations, request.script.port)
            group.run(request)
        finally:
            group.close()
        self.status.end(group.roles, None, is_final=True)

    def _regroup(self, request: protocol.Regroup, emit: Emit) -> DeviceGroup:
        wanted, failed = self._wanted.group_of(request.role), self._latest.get(request.role)
        in_use = any(group.devices.name == wanted.name and group.roles for group in self._open_groups())
        used, answered = (failed.bundles, failed.answered) if failed else ([], set())
        allowed = range(request.at_least, wanted.size + 1) if request.at_least else ()
        sizes = [size for size in allowed if size % request.multiple_of == 0]
        return self._reservations.renew(wanted, used, answered, in_use, sizes, emit)

    def _abort(self, request: protocol.AbortGroup) -> NoReturn:
        group = self._latest.get(request.role)
        ranks = group.guard.ranks if group and group.started and not group.closed else ()
        raise LockstepError(replace(request.diagnosis, ranks=ranks))

    def _fail(self, request: protocol.ControllerRequest, error: GroupError) -> NoReturn:
        """Ends the one group that has the fault."""
        group = self._latest.get(request.role)
        if isinstance(request, protocol.BuildInstance | protocol.RunStep):
            group = self._instances.get(request.key)
        if group is not None:
            with group.turn:
                group.failure = group.failure or error
                group.close()
            self.status.end(group.roles, error, is_final=True)
        raise error

    def _assign(self, group: RankGroup, request: protocol.ControllerRequest, emit: Emit) -> None:
        group.emit, group.on_view = emit, partial(self.status.post, request.folder, group.roles)
        self._latest.update(dict.fromkeys(group.roles, group))

    def _start_standby(self, devices: DeviceGroup) -> RankGroup | None:
        if self._is_closing:
            return None
        group = self._new_group(RankGroup, devices)
        group.start(self._reservations, servers=self._servers.get(devices.name))
        return group

    def _new_group(self, kind: type[Group], devices: DeviceGroup) -> Group:
        with self._lock:
            self._all.add(group := kind(self._job, devices, self._folder))
        return group

    def _open_groups(self) -> list[RankGroup]:
        with self._lock:
            return [group for group in self._all if not group.closed]

    def _log_prefix(self, devices: DeviceGroup, roles: tuple[str, ...]) -> str:
        """Living instances never share a log file, and a restarted role goes on with its own."""
        main_role = DEFAULT_ROLE if DEFAULT_ROLE in devices.workers else devices.workers[0]
        stem = f"{devices.name}-" if len(self._wanted.groups) > 1 else ""
        if main_role not in roles:
            stem += f"{roles[0]}-"
        stem = stem.replace("/", "_")
        taken = {group.log_prefix for group in self._all if not group.closed}
        numbered = (f"{stem}instance-{number}-" for number in itertools.count(2))
        return next(prefix for prefix in itertools.chain([stem], numbered) if prefix not in taken)
