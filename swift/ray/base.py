"""RayHelper: two decorators that run a class's methods on every rank of a device group."""

import atexit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, ParamSpec, TypeVar

from swift.config.devices import DEFAULT_ROLE, Device, DeviceGroups, parse_count, parse_device_groups
from swift.config.errors import UsageError
from swift.ray import binding, context, timeouts
from swift.ray.dispatch import Collect, Dispatch, Execute, Policy
from swift.ray.errors import LockstepError
from swift.ray.lockstep.report.failure_report import write_failure
from swift.ray.lockstep.snapshot import Diagnosis
from swift.ray.protocol import Cluster, HoldMemory, RayOptions, Script
from swift.system.memory_files import MemoryFile

if TYPE_CHECKING:
    from swift.ray.driver.session import Session

Class = TypeVar("Class", bound=type)
Params = ParamSpec("Params")
Result = TypeVar("Result")


class RayHelper:
    """The decorators only record. An instance built after `initialize` gets ranks; any other is a plain object."""

    _session: ClassVar["Session | None"] = None

    @staticmethod
    def worker(group: str | Sequence[str]) -> Callable[[Class], Class]:
        """Run the class on the device groups that list these roles under `workers`."""
        roles = (group,) if isinstance(group, str) else tuple(group) if isinstance(group, list | tuple) else ()
        if not roles or not all(isinstance(role, str) for role in roles):
            raise TypeError(f"group must be a role or a list of roles, as in worker(group='default'), not {group!r}")
        return lambda cls: binding.mark_worker(cls, roles)

    @staticmethod
    def function(
        group: str, dispatch: Dispatch = "all", execute: Execute = "all", collect: Collect = "none"
    ) -> Callable[[Callable[Params, Result]], Callable[Params, Result]]:
        """Make a method a step: called on the driver, it runs on the ranks of `group` and waits for all of them."""
        policy = Policy(group, dispatch, execute, collect)
        return lambda function: binding.mark_step(function, policy)

    @staticmethod
    def initialize(
        device_groups: DeviceGroups | Mapping[str, Any] | str | None = None,
        *,
        nproc_per_node: int | str | None = None,
        nnodes: int = 1,
        address: str | Cluster | None = None,
        private: bool = False,
        use_cpu: bool = False,
        placement_timeout: float = timeouts.PLACEMENT,
        stall_timeout: float = timeouts.STALL,
        ddp_timeout: float = timeouts.BUSY,
        forward_env: Sequence[str] = (),
        exp_name: str | None = None,
        start_ahead: bool = True,
        roles: Sequence[str] = (),
        preload: Sequence[str] = (),
    ) -> None:
        """Join a cluster, or start a private one in the background. `docs/ray.md` describes the arguments."""
        if context.in_rank():
            return  # A rank imports the worker's module, which may call this at its top level.
        from swift.ray.driver.session import Session

        if device_groups is not None and not isinstance(device_groups, DeviceGroups):
            device_groups = parse_device_groups(device_groups)
        roles = (roles,) if isinstance(roles, str) else tuple(roles)
        if device_groups is not None:
            for role in roles:
                device_groups.group_of(role)
        if stall_timeout <= 0 or ddp_timeout <= 0 or placement_timeout < 0:
            raise UsageError("stall_timeout and ddp_timeout must be above 0 seconds, and placement_timeout 0 or more.")
        options = RayOptions(
            groups=device_groups,
            count=None if nproc_per_node is None else parse_count(nproc_per_node, "nproc_per_node"),
            nodes=nnodes,
            roles=roles,
            address=address,
            private=private,
            use_cpu=use_cpu,
            deadlines=timeouts.GuardTimeouts(placement_timeout, stall_timeout, ddp_timeout),
            forward_env=(forward_env,) if isinstance(forward_env, str) else tuple(forward_env),
            exp_name=exp_name or "swift",
            start_ahead=start_ahead,
            preload=(preload,) if isinstance(preload, str) else tuple(preload),
        )
        if RayHelper._session is None:
            RayHelper._session = Session(options)
            binding.provider = binding.provider or RayHelper._session
            atexit.register(RayHelper.teardown)
        elif RayHelper._session.options != options:
            raise UsageError("RayHelper is already initialized with other arguments. Call RayHelper.teardown() first.")

    @staticmethod
    def attach(folder: Path | None = None, on_message: Callable[[int, object], None] | None = None) -> None:
        """Send the ranks' logs and any failure.json to `folder`, and what they `send` to `on_message(rank, obj)`."""
        context.current.folder = None if folder is None else Path(folder).absolute()
        context.current.on_message = on_message

    @staticmethod
    def run_script(script: Script, role: str = DEFAULT_ROLE) -> None:
        """Run a script on every rank of a role's group, as torchrun would, and wait until all have ended."""
        RayHelper._started().run_script(script, role)

    @staticmethod
    def submit(step: Callable[Params, Result], /, *args: Params.args, **kwargs: Params.kwargs) -> Future[Result]:
        """Start a step, or the construction of a worker class, without waiting. A local one runs at once."""
        call, session = partial(step, *args, **kwargs), RayHelper._session
        instance = getattr(step, "__self__", None)
        if instance is None and session is not None and binding.provider is session:
            return session.submit(call)
        return binding.submit(call, instance)

    @staticmethod
    def lead(leader: binding.RankProvider | None) -> None:
        """Run the steps of new instances on an outside torchrun's ranks, of which this process is the first."""
        binding.provider, context.current.leads = leader or RayHelper._session, leader is not None

    @staticmethod
    def regroup(at_least: int | None = None, role: str = DEFAULT_ROLE, multiple_of: int = 1) -> int:
        """After a failure, wait for devices in place of any that were lost. Returns the size of the next instance."""
        return RayHelper._started().regroup(role, at_least, multiple_of)

    @staticmethod
    def memory_files(count: int, role: str = DEFAULT_ROLE) -> list[list[MemoryFile]]:
        """Returns `count` files for each rank of the role's latest instance, in its node's memory. 0 frees them.

        They outlive the ranks and end with the job. A later instance's rank on the same node gets the same files.
        """
        return list(RayHelper._started().connect().ask(HoldMemory(role, context.current.folder, count)))

    @staticmethod
    def interrupt() -> None:
        """Make `swift.ray.interrupted()` true on every rank. A signal handler may call this during a step."""
        if RayHelper._session is not None:
            RayHelper._session.link.notify("interrupt")

    @staticmethod
    def teardown() -> None:
        """End every rank and a private cluster, and forget what was attached. It is safe to call at any time."""
        session, RayHelper._session = RayHelper._session, None
        RayHelper.attach()
        if session is not None:
            if binding.provider is session:
                binding.provider = None
            atexit.unregister(RayHelper.teardown)
            session.close()

    @staticmethod
    def world_size(role: str = DEFAULT_ROLE) -> int:
        return RayHelper._started().groups.group_of(role).size

    @staticmethod
    def device(role: str = DEFAULT_ROLE) -> Device:
        return RayHelper._started().groups.group_of(role).device

    @staticmethod
    def _started() -> "Session":
        if RayHelper._session is None:
            raise UsageError("There are no device groups yet. Call RayHelper.initialize() first.")
        return RayHelper._session


def out_of_step(
    summary: str, suspects: Sequence[int], evidence: Sequence[str] = (), advice: str = "", role: str | None = None
) -> NoReturn:
    """Report a `mismatch` that the driver found between steps, and end the ranks of `role` or of the last step."""
    advice = advice or "Look for code, files or libraries that differ by rank or by machine."
    diagnosis = Diagnosis("mismatch", summary, tuple(suspects), (), tuple(evidence), advice=advice)
    if RayHelper._session is not None:
        RayHelper._session.abort(diagnosis, role)
    if context.current.folder is not None:
        write_failure(diagnosis, context.current.folder)
    raise LockstepError(diagnosis)
