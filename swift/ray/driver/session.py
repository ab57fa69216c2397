"""The driver's side of a job: everything between `RayHelper.initialize` and `teardown`."""

import itertools
import os
import signal
import socket
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from swift.config.devices import DeviceGroups
from swift.config.errors import SwiftError
from swift.ray import context, environment, protocol, signals
from swift.ray.dispatch import Arguments
from swift.ray.driver import discovery
from swift.ray.driver.controller_link import ENDED, ControllerLink, log
from swift.ray.driver.pickling import pack
from swift.ray.driver.remote_instance import RemoteInstance, StepFuture
from swift.ray.lockstep.report import status_file
from swift.ray.lockstep.snapshot import Diagnosis


class Session:
    def __init__(self, options: protocol.RayOptions) -> None:
        self.options = options
        self._keys, self._connecting, self._closed = itertools.count(), threading.RLock(), False
        cluster = options.address
        if not isinstance(cluster, protocol.Cluster):
            cluster = discovery.choose_cluster(cluster, options.private)
        groups, gpus = options.groups, None
        if cluster.private:
            # This machine is the whole cluster, so the answer need not wait for Ray.
            groups, gpus = discovery.local_groups(groups, options.count, options.use_cpu, options.nodes, options.roles)
        self._job = protocol.JobSpec(options, cluster, groups, environment.capture(options.forward_env))
        self.link, self._gpus = ControllerLink(self._job, gpus), gpus
        self.groups: DeviceGroups = groups if groups and cluster.private else self.link.joined()
        if options.groups is None and not options.use_cpu and self.groups.groups[0].device == "CPU":
            size = self.groups.groups[0].size
            log.warning("There is no GPU, so the job runs on %d CPU rank%s.", size, "s" * (size > 1))

    def prepare(self, cls: type, roles: tuple[str, ...], arguments: Arguments) -> Callable[[], RemoteInstance]:
        groups = dict.fromkeys(self.groups.group_of(role) for role in roles)
        keys = {tuple(role for role in roles if role in group.workers): next(self._keys) for group in groups}
        return partial(self._build, cls, keys, pack(cls, (cls, arguments)))

    def submit(self, call: Callable[[], Any]) -> StepFuture:
        future = StepFuture(self.connect(), call)
        future.thread.start()
        return future

    def run_script(self, script: protocol.Script, role: str) -> None:
        self.groups.group_of(role)
        link, folder = self.connect(), context.current.folder
        link.joined()
        if folder is not None and not script.restarts:
            for stale in (folder / "failure.json", *folder.glob("logs/rank-*.log")):
                stale.unlink(missing_ok=True)
        driver_env, variables = environment.capture(self.options.forward_env), environment.without_launchers(os.environ)
        with signals.deferring_signals(partial(link.notify, "signal"), (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)):
            link.ask(protocol.RunScript(role, folder, script, driver_env, variables, socket.gethostname()))
        if folder is not None:
            status_file.conclude(folder, None)

    def regroup(self, role: str, at_least: int | None, multiple_of: int) -> int:
        name = self.groups.group_of(role).name
        renewed = self.connect().ask(protocol.Regroup(role, context.current.folder, at_least, multiple_of))
        with self._connecting:  # Another thread may be regrouping another device group.
            groups = (renewed if group.name == name else group for group in self.groups.groups)
            self.groups = replace(self.groups, groups=tuple(groups))
        return int(renewed.size)

    def abort(self, diagnosis: Diagnosis, role: str | None) -> None:
        if role is not None:
            self.groups.group_of(role)
        if not self.link.closed:
            self.link.ask(protocol.AbortGroup(role or self.link.last_role, context.current.folder, diagnosis))

    def connect(self) -> ControllerLink:
        """Starts a new controller if an interrupt ended the last one and the caller carried on."""
        with self._connecting:
            if self._closed:
                raise SwiftError(ENDED)
            if self.link.closed:
                self.link = ControllerLink(replace(self._job, groups=self.groups), self._gpus)
            return self.link

    def close(self) -> None:
        with self._connecting:
            self._closed = True
        self.link.close()

    def _build(self, cls: type, keys: dict[tuple[str, ...], int], payload: bytes) -> RemoteInstance:
        link, folder = self.connect(), context.current.folder
        instance = RemoteInstance(link, cls, self.groups, {role: key for roles, key in keys.items() for role in roles})
        driver_env, released = environment.capture(self.options.forward_env), tuple(link.released)
        try:
            for roles, key in keys.items():
                link.ask(protocol.BuildInstance(roles[0], folder, key, roles, payload, driver_env, released))
        except SwiftError:
            instance.release()
            raise
        return instance
