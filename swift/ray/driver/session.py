"""The driver's side of a job: everything between `RayHelper.initialize` and `teardown`."""

import itertools
import pickle
import weakref
from dataclasses import dataclass, replace
from typing import Any

from swift.config.devices import DeviceGroups
from swift.config.errors import SwiftError
from swift.ray import context, environment, topology
from swift.ray.binding import Address
from swift.ray.dispatch import Arguments, Policy
from swift.ray.driver import discovery, scripts
from swift.ray.driver.controller_link import ControllerLink, log
from swift.ray.driver.pickling import pack, pack_each
from swift.ray.lockstep.snapshot import Diagnosis
from swift.ray.protocol import AbortGroup, BuildInstance, Cluster, JobSpec, Regroup, RunStep, Script
from swift.ray.timeouts import Deadlines
from swift.system.resources import total_memory


@dataclass(frozen=True)
class Options:
    """The arguments of `RayHelper.initialize`."""

    groups: DeviceGroups | None
    count: int | None
    nodes: int
    address: str | Cluster | None
    private: bool
    use_cpu: bool
    deadlines: Deadlines
    forward_env: tuple[str, ...]
    exp_name: str
    start_ahead: bool


@dataclass(frozen=True)
class InstanceSpec:
    """An instance that is yet to be built on the ranks."""

    cls: type
    roles: dict[str, tuple[str, ...]]  # By device group.
    payload: bytes


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._keys = itertools.count()
        cluster = options.address
        if not isinstance(cluster, Cluster):
            cluster = discovery.choose_cluster(cluster, options.private)
        groups, self._gpus = options.groups, None
        if cluster.private:
            # This machine is the whole cluster, so the answer need not wait for Ray.
            gpus = discovery.local_gpus()
            groups = groups or topology.default_groups(options.count, len(gpus), options.use_cpu, options.nodes)
            self._gpus = topology.fit_machine(groups, gpus, total_memory())
        self._job = JobSpec(
            cluster=cluster,
            groups=groups,
            count=options.count,
            nodes=options.nodes,
            use_cpu=options.use_cpu,
            cpus_may_be_shared=options.groups is None or not cluster.shared or bool(cluster.node_ip),
            deadlines=options.deadlines,
            exp_name=options.exp_name,
            start_ahead=options.start_ahead,
            driver_env=environment.capture(options.forward_env),
        )
        self._link = ControllerLink(self._job, self._gpus)
        self.groups: DeviceGroups = groups if groups and cluster.private else self._link.joined()
        if options.groups is None and not options.use_cpu and self.groups.groups[0].device == "CPU":
            size = self.groups.groups[0].size
            log.warning("There is no GPU, so the job runs on %d CPU rank%s.", size, "s" * (size > 1))

    def spec(self, cls: type, roles: tuple[str, ...], arguments: Arguments) -> InstanceSpec:
        groups = dict.fromkeys(self.groups.group_of(role) for role in roles)
        by_group = {group.name: tuple(role for role in roles if role in group.workers) for group in groups}
        return InstanceSpec(cls, by_group, pack(cls, (cls, arguments)))

    def build(self, spec: InstanceSpec) -> "RemoteInstance":
        self._reconnect()
        keys = {name: next(self._keys) for name in spec.roles}
        ranks = RemoteInstance(self._link, spec.cls, self.groups, keys)
        driver_env = environment.capture(self.options.forward_env)
        class_name, folder = spec.cls.__name__, context.current.folder
        try:
            for name, roles in spec.roles.items():
                self._link.ask(BuildInstance(keys[name], name, class_name, roles, spec.payload, driver_env, folder))
        except SwiftError:
            ranks.release()
            raise
        return ranks

    def run_script(self, script: Script, role: str) -> None:
        self._reconnect()
        driver_env = environment.capture(self.options.forward_env)
        scripts.run(self._link, script, self.groups.group_of(role).name, driver_env, context.current.folder)

    def regroup(self, role: str, at_least: int | None) -> int:
        self._reconnect()
        self.groups = self._link.ask(Regroup(self.groups.group_of(role).name, at_least, context.current.folder))
        return int(self.groups.group_of(role).size)

    def interrupt(self) -> None:
        self._link.interrupt()

    def abort(self, diagnosis: Diagnosis) -> None:
        if not self._link.closed:
            self._link.ask(AbortGroup(diagnosis, context.current.folder))

    def close(self) -> None:
        self._link.close()

    def _reconnect(self) -> None:
        if self._link.closed:  # An interrupt ended the last controller, and the caller carried on.
            self._link = ControllerLink(replace(self._job, groups=self.groups), self._gpus)


class RemoteInstance:
    """The ranks of one instance, on each of its device groups. They end when it is collected."""

    def __init__(self, link: ControllerLink, cls: type, groups: DeviceGroups, keys: dict[str, int]) -> None:
        self._link, self._cls, self._groups, self._keys = link, cls, groups, keys
        self.release = weakref.finalize(self, link.release, tuple(keys.values()))
        self.release.atexit = False

    def step(self, name: str, address: Address, policy: Policy, arguments: Arguments) -> Any:
        group = self._groups.group_of(policy.role)
        request = RunStep(
            key=self._keys[group.name],
            name=name,
            address=address,
            payloads=pack_each(self._cls, policy.split(group.size, arguments)),
            alone=policy.execute == "first",
            first_result_only=policy.first_result_only,
            folder=context.current.folder,
        )
        return policy.join([pickle.loads(result) for result in self._link.ask(request)])

    def __reduce__(self) -> Any:
        raise TypeError(f"a {self._cls.__name__} that has ranks cannot be copied or pickled; pass its data instead")
