"""All of a job's groups of ranks, and the devices under them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import ray

from swift.config.devices import DeviceGroups
from swift.config.errors import SwiftError
from swift.ray.controller.placement import Reservations
from swift.ray.controller.rank_group import RankGroup
from swift.ray.controller.script_group import ScriptGroup
from swift.ray.errors import GroupError, LockstepError
from swift.ray.lockstep.report.status_file import StatusWriter
from swift.ray.lockstep.snapshot import Diagnosis
from swift.ray.protocol import BuildInstance, ControllerEvent, JobSpec, RunScript, RunStep
from swift.ray.rank.actor import Construct, Invoke, RankCall


class GroupManager:
    def __init__(
        self,
        job: JobSpec,
        groups: DeviceGroups,
        folder: Path,
        emit: Callable[[ControllerEvent], None],
        board: StatusWriter,
    ) -> None:
        self._job, self._folder, self._emit, self._board = job, folder, emit, board
        self._devices = {group.name: group for group in groups.groups}
        self._reservations = Reservations(job, groups, emit)
        self._spare: dict[str, RankGroup] = {}
        self._groups: dict[int, RankGroup] = {}
        self._failures: dict[int, GroupError] = {}
        self._last_key = -1
        self._script: ScriptGroup | None = None
        self._wanted = groups
        self._answered: dict[str, set[str]] = {}  # By device group: the nodes that were there when it last ended.

    def start_ahead(self) -> None:
        """Start ranks for the first instance on each device group, while the driver is still busy."""
        for name in self._devices:
            self._spare[name] = self._new_group(name)
            try:
                self._start(self._spare[name])
            except SwiftError:
                del self._spare[name]  # The first build tries again, and reports what goes wrong.

    def build(self, request: BuildInstance) -> None:
        group = self._spare.pop(request.device_group, None) or self._new_group(request.device_group)
        self._groups[request.key] = group
        if not group.started:
            try:
                self._start(group)
            except BaseException:
                del self._groups[request.key]
                raise
        calls = [
            RankCall(
                "__init__",
                self._log(group, rank, request.folder),
                Construct(request.payload, request.roles, request.driver_env, variables),
            )
            for rank, variables in enumerate(group.variables(request.driver_env))
        ]
        self._step(request.key, calls, False, request.folder)

    def run(self, request: RunStep) -> list[bytes]:
        if request.key in self._failures:
            raise self._failures[request.key]
        group = self._groups[request.key]
        calls = [
            RankCall(
                request.name,
                self._log(group, rank, request.folder),
                Invoke(payload, request.address, keep_result=rank == 0 or not request.first_result_only),
            )
            for rank, payload in enumerate(request.payloads)
        ]
        return self._step(request.key, calls, request.alone, request.folder)

    def launch(self, request: RunScript) -> None:
        self._script = group = ScriptGroup(self._job, self._devices[request.device_group], self._folder, self._emit)
        group.on_view = partial(self._board.post, request.folder)
        try:
            group.start(self._reservations.bundles(group.devices), request.script.port)
            group.run(request)
        finally:
            self._board.settle()
            self._answered[group.devices.name] = group.close()
            self._script = None

    def regroup(self, name: str, at_least: int | None) -> DeviceGroups:
        wanted = next(group for group in self._wanted.groups if group.name == name)
        self._devices[name] = self._reservations.renew(wanted, self._answered.pop(name, set()), at_least)
        return replace(self._wanted, groups=tuple(self._devices.values()))

    def interrupt(self) -> None:
        for group in self._groups.values():
            group.interrupted = True

    def stop_script(self, number: int) -> bool:
        """Whether there is a script to take the signal."""
        if (group := self._script) is None or not group.started:
            return False
        group.stop_signal = number
        return True

    def abort(self, diagnosis: Diagnosis) -> NoReturn:
        group = self._groups.get(self._last_key)
        self._fail(self._last_key, LockstepError(replace(diagnosis, ranks=group.guard.ranks if group else ())))

    def release(self, key: int) -> None:
        self._failures.pop(key, None)
        if group := self._groups.get(key):
            self._answered[group.devices.name] = group.close()
            del self._groups[key]

    def close(self) -> None:
        """Leave a cluster that goes on without us."""
        for group in filter(None, [*self._groups.values(), self._script]):
            group.close()
        with suppress(Exception):  # Ray also removes a finished job's placement groups, only later.
            self._reservations.close()
        ray.shutdown()

    def _new_group(self, name: str) -> RankGroup:
        return RankGroup(self._job, self._devices[name], self._folder, self._emit)

    def _start(self, group: RankGroup) -> None:
        group.start(self._reservations.bundles(group.devices))

    def _step(self, key: int, calls: list[RankCall], alone: bool, folder: Path | None) -> list[bytes]:
        self._last_key = key
        self._groups[key].on_view = partial(self._board.post, folder)
        try:
            return self._groups[key].step(calls, alone)
        except GroupError as error:
            self._fail(key, error)

    def _fail(self, key: int, error: GroupError) -> NoReturn:
        self._board.settle()
        self.release(key)
        self._failures[key] = error
        raise error

    def _log(self, group: RankGroup, rank: int, folder: Path | None) -> Path | None:
        if folder is None:
            return None
        prefix = f"{group.devices.name.replace('/', '_')}-" if len(self._devices) > 1 else ""
        return folder / "logs" / f"{prefix}rank-{rank}.log"
