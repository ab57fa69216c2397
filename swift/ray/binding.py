"""Turns a decorated class's construction and calls into steps, by what each instance is bound to.

A class from `__main__` travels to the ranks by value, with these wrappers and the globals they name.
So the wrappers hold no state: they only call functions of this module, which travel by name.
"""

import functools
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from swift.config.errors import UsageError
from swift.ray.context import named_call
from swift.ray.dispatch import Address, Arguments, Policy

_BINDING = "_swift_binding"  # An instance without this attribute is local, and every call on it is plain.
_ROLES = "_swift_roles"
_STEP = "_swift_step"
_WRAPPED = "_swift_wrapped"


class Remote(Protocol):
    """The ranks behind one instance on the driver."""

    def step(self, name: str, address: Address, policy: Policy, arguments: Arguments) -> Any: ...

    def submit(self, call: Callable[[], Any]) -> Future[Any]: ...


class RankProvider(Protocol):
    """Gives instances their ranks. It is a session on Ray, or rank 0 under an outside torchrun."""

    def prepare(self, cls: type, roles: tuple[str, ...], arguments: Arguments) -> Callable[[], Remote]:
        """Pickles the arguments now, and returns the function that builds the instance on its ranks."""


provider: RankProvider | None = None


@dataclass(frozen=True)
class Step:
    function: Callable[..., Any]
    policy: Policy


@dataclass(frozen=True)
class _Constructing:
    """An instance whose `__init__` is running. It makes only the decorated calls of `roles`."""

    roles: tuple[str, ...]


def mark_worker(cls: type[Any], roles: tuple[str, ...]) -> Any:
    """Record a class's roles, and see that its instances, and those of its subclasses, go through `_construct`."""
    own_new = cls.__new__ if "__new__" in vars(cls) else None

    # A subclass's constructor is wrapped at its first use, when class decorators such as dataclass are done with it.
    @functools.wraps(cls.__init__, assigned=())
    def new(actual: type[Any], /, *args: Any, **kwargs: Any) -> Any:
        _wrap_constructor(actual)
        create = own_new or super(cls, actual).__new__
        return create(actual) if create is object.__new__ else create(actual, *args, **kwargs)

    setattr(cls, _ROLES, roles)
    cls.__new__ = staticmethod(new)
    return cls


def mark_step(function: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    step = Step(function, policy)

    @functools.wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, step, (args, kwargs))

    setattr(method, _STEP, step)
    return method


def submit(call: Callable[[], Any], instance: object) -> Future[Any]:
    remote = getattr(instance, "__dict__", {}).get(_BINDING)
    return run_now(call) if remote is None or isinstance(remote, _Constructing) else remote.submit(call)


def run_now(call: Callable[[], Any]) -> Future[Any]:
    """Local steps stay on the calling thread, where Ctrl-C reaches them and torch's per-thread settings hold."""
    future: Future[Any] = Future()
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
    return future


def build_in_rank(payload: bytes, roles: tuple[str, ...]) -> Any:
    cls, (args, kwargs) = pickle.loads(payload)
    instance = cls.__new__(cls, *args, **kwargs)
    _bind(instance, _Constructing(roles))
    instance.__init__(*args, **kwargs)
    object.__delattr__(instance, _BINDING)
    return instance


def call_in_rank(instance: Any, address: Address, payload: bytes) -> Any:
    (depth, name), (args, kwargs) = address, pickle.loads(payload)
    method = vars(type(instance).__mro__[depth])[name]
    # Decorators outside ours have already run, on the driver.
    function = getattr(method, _STEP).function if hasattr(method, _STEP) else method
    return function(instance, *args, **kwargs)


def _wrap_constructor(cls: type[Any]) -> None:
    own_init = vars(cls).get("__init__")
    if getattr(own_init, _WRAPPED, None) is cls:
        return

    @functools.wraps(cls.__init__)
    def constructor(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init = own_init.__get__(self, cls) if own_init else super(cls, self).__init__
        if type(self) is cls:
            _construct(self, init, (args, kwargs))
        else:
            init(*args, **kwargs)

    setattr(constructor, _WRAPPED, cls)
    cls.__init__ = constructor


def _construct(instance: Any, init: Callable[..., None], arguments: Arguments) -> None:
    args, kwargs = arguments
    if provider is None or _BINDING in getattr(instance, "__dict__", {}):  # Under torchrun the driver is a rank too.
        init(*args, **kwargs)
        return
    # The arguments are pickled first, since the driver's own `__init__` may change its arguments.
    build = provider.prepare(type(instance), getattr(instance, _ROLES), arguments)
    _bind(instance, _Constructing(roles=()))
    init(*args, **kwargs)
    _bind(instance, build())


def _call(instance: Any, step: Step, arguments: Arguments) -> Any:
    binding: Remote | _Constructing | None = getattr(instance, "__dict__", {}).get(_BINDING)
    name, role = step.function.__name__, step.policy.role
    if isinstance(binding, _Constructing):
        if role not in binding.roles:
            return None
    elif binding is not None:
        cls = type(instance)
        if role not in getattr(cls, _ROLES):
            raise UsageError(
                f"{cls.__name__}.{name} runs on {role!r}, which is not a group of its class. "
                "Add it to @RayHelper.worker(group=[...])."
            )
        return binding.step(name, _address(cls, step), step.policy, arguments)
    with named_call(name):
        return step.function(instance, *arguments[0], **arguments[1])


def _address(cls: type[Any], step: Step) -> Address:
    for depth, owner in enumerate(cls.__mro__):
        for name, member in vars(owner).items():
            if getattr(member, _STEP, None) is step:
                return depth, name
    # Hidden by a decorator that keeps no attributes.
    name = step.function.__name__
    return next(depth for depth, owner in enumerate(cls.__mro__) if name in vars(owner)), name


def _bind(instance: Any, binding: Remote | _Constructing) -> None:
    object.__setattr__(instance, _BINDING, binding)  # Frozen dataclasses refuse plain assignment.
