"""The driver's handle on the ranks of one instance, whose steps take turns in the order of their calls."""

import pickle
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from swift.config.devices import DeviceGroups
from swift.ray import context
from swift.ray.dispatch import Address, Arguments, Policy
from swift.ray.driver.controller_link import ControllerLink
from swift.ray.driver.pickling import pack_each
from swift.ray.protocol import RunStep


class StepFuture(Future[Any]):
    """Runs `call` in a thread, once the call submitted before it is over.

    The thread is a daemon, because Python would wait for a pool's threads before it tears the job down at exit.
    """

    def __init__(self, link: ControllerLink, call: Callable[[], Any], previous: threading.Event | None = None) -> None:
        link.check_not_nested()  # The new thread could not tell that its caller is inside a step.
        super().__init__()
        self.over, self._link = threading.Event(), link
        self.thread = threading.Thread(target=self._run, args=(call, previous), name="swift-step", daemon=True)

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(timeout)
        except BaseException as error:
            if not isinstance(error, Exception):  # An interrupt ends the ranks, as it does during a direct call.
                self._link.close()
            raise

    def _run(self, call: Callable[[], Any], previous: threading.Event | None) -> None:
        if previous is not None:
            previous.wait()
        try:
            result = call() if self.set_running_or_notify_cancel() else None
        except BaseException as error:
            self.over.set()
            self.set_exception(error)
        else:
            self.over.set()  # This comes first, since the future's callbacks may call the instance's next step.
            if not self.cancelled():
                self.set_result(result)


class RemoteInstance:
    """The ranks of one instance, on each of its device groups. They end when it is garbage collected."""

    def __init__(self, link: ControllerLink, cls: type, groups: DeviceGroups, keys: dict[str, int]) -> None:
        self._link, self._cls, self._groups, self._keys = link, cls, groups, keys
        self._turn, self._submitting = threading.Lock(), threading.Lock()
        self._last_submitted: threading.Event | None = None
        self._own_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.release = weakref.finalize(self, link.release, tuple(set(keys.values())))
        self.release.atexit = False

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        with self._submitting:
            future = StepFuture(self._link, call, self._last_submitted)
            self._own_threads.add(future.thread)
            future.thread.start()
            self._last_submitted = future.over
        return future

    def step(self, name: str, address: Address, policy: Policy, arguments: Arguments) -> Any:
        self._link.check_usable()
        payloads = pack_each(self._cls, policy.split(self._groups.group_of(policy.role).size, arguments))
        alone, key, folder = policy.execute == "first", self._keys[policy.role], context.current.folder
        request = RunStep(policy.role, folder, key, name, address, payloads, alone, policy.first_result_only)
        try:
            if self._last_submitted is not None and threading.current_thread() not in self._own_threads:
                self._last_submitted.wait()
            with self._turn:
                results = self._link.ask(request)
        except BaseException as error:
            if not isinstance(error, Exception):
                self._link.close()
            raise
        return policy.join([pickle.loads(result) for result in results])

    def __reduce__(self) -> Any:
        raise TypeError(f"a {self._cls.__name__} that has ranks cannot be copied or pickled; pass its data instead")
