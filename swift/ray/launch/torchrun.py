"""Steps under an outside torchrun, where there is neither Ray nor a guard.

Rank 0 is the driver too. It posts each step in the launcher's store, and the other ranks follow.
"""

import itertools
import os
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from swift.config.errors import EndedElsewhereError, SwiftError
from swift.ray import binding, context, signals, timeouts
from swift.ray.dispatch import Address, Arguments, Policy
from swift.ray.driver.pickling import pack, pack_each
from swift.ray.driver.single_process import reported_alone


@dataclass(frozen=True)
class _StepOrder:
    payloads: list[bytes]
    folder: Path | None
    roles: tuple[str, ...] = ()
    address: Address | None = None  # None builds the instance.


@dataclass(frozen=True)
class _Exit:
    code: int
    text: str


@dataclass(frozen=True)
class _Signal:
    number: int


class _Rank:
    def __init__(self, timeout: float) -> None:
        import torch.distributed as dist

        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        self._store = dist.PrefixStore(f"swift-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._timeout = timeout
        self._instance: Any = None

    def _perform(self, order: _StepOrder) -> Any:
        if self.rank >= len(order.payloads):
            return None
        if order.address is not None:
            return binding.call_in_rank(self._instance, order.address, order.payloads[self.rank])
        self._instance = binding.build_in_rank(order.payloads[self.rank], order.roles)
        return None

    def _put(self, key: str, value: object) -> None:
        self._store.set(key, pickle.dumps(value))  # type: ignore[arg-type]

    def _take(self, key: str, awaited: int, timeout: float | None = None) -> Any:
        """It polls, since no signal handler runs during the store's own wait."""
        began, timeout = time.monotonic(), timeout or self._timeout
        while not self._store.check([key]):
            if (waited := time.monotonic() - began) > timeout:
                raise SwiftError(f"Rank {self.rank} waited {timeout:g} s for rank {awaited} (--ddp_timeout).")
            time.sleep(min(timeouts.POLL_INTERVAL, 0.001 + waited / 10))
        return pickle.loads(self._store.get(key))


class Leader(_Rank):
    """This is rank 0, which gives a decorated class its ranks in place of a session."""

    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        self._turns, self._heard = itertools.count(), 0
        self._listening, self._over = threading.Lock(), threading.Event()
        self._listener_error: Exception | None = None
        threading.Thread(target=self._keep_listening, daemon=True).start()

    def prepare(self, cls: type, roles: tuple[str, ...], arguments: Arguments) -> Callable[[], "Leader"]:
        payloads = [pack(cls, (cls, arguments))] * self.size

        def build() -> Leader:
            self._run(_StepOrder(payloads, context.current.folder, roles))
            return self

        return build

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        return binding.run_now(call)

    def step(self, name: str, address: Address, policy: Policy, arguments: Arguments) -> Any:
        payloads = pack_each(type(self._instance), policy.split(self.size, arguments))
        return policy.join(self._run(_StepOrder(payloads, context.current.folder, address=address)))

    def announce_exit(self, code: int, text: str) -> None:
        """The store may live in this process, so the others get a moment to read it."""
        self._over.set()
        deadline = time.monotonic() + timeouts.STOP
        with suppress(SwiftError, RuntimeError):
            self._put(f"order/{next(self._turns)}", _Exit(code, text))
            for rank in range(1, self.size):
                self._take(f"left/{rank}", rank, max(0.001, deadline - time.monotonic()))

    def _run(self, order: _StepOrder) -> list[Any]:
        self._put(f"order/{(turn := next(self._turns))}", order)
        results = [self._perform(order)]
        for rank in range(1, self.size):
            results.append(result := self._take(f"result/{turn}/{rank}", rank))
            self._store.delete_key(f"result/{turn}/{rank}")
            if isinstance(result, _Exit):
                raise EndedElsewhereError(result.code, result.text)
        self._store.delete_key(f"order/{turn}")
        self._listen()
        if self._listener_error is not None:
            raise self._listener_error
        return results[: len(order.payloads)]

    def _keep_listening(self) -> None:
        try:
            while not self._over.wait(timeouts.POLL_INTERVAL):
                self._listen()
        except Exception as error:
            self._listener_error = error

    def _listen(self) -> None:
        with self._listening:
            while self._store.check([key := f"message/{self._heard + 1}"]):
                rank, message = pickle.loads(self._store.get(key))
                self._heard += 1
                if isinstance(message, _Signal):
                    signals.pass_on(message.number)
                elif context.current.on_message is not None:
                    context.current.on_message(rank, message)


class Follower(_Rank):
    def follow(self, divert: Callable[[Path], AbstractContextManager[object]]) -> None:
        """Returns if the job succeeded. `divert` sends this process's output to a file."""

        def forward(number: int) -> None:
            threading.Thread(target=self._post, args=(_Signal(number),), daemon=True).start()

        context.current.post = self._post
        with signals.deferring_signals(forward) as stop, ExitStack() as stack:
            try:
                for turn in itertools.count():
                    order = self._take(f"order/{turn}", 0)
                    if isinstance(order, _Exit):
                        if order.code:
                            raise EndedElsewhereError(order.code, "rank 0 ended the job.")
                        return
                    if order.address is None and order.folder is not None:
                        stack.enter_context(divert(order.folder / "logs" / f"rank-{self.rank}.log"))
                    self._run_order(turn, order)
            finally:
                stop.withdraw()  # Our own end says more than the SIGTERM that torchrun sends after it.
                context.current.post = None
                with suppress(RuntimeError):
                    self._put(f"left/{self.rank}", None)

    def _run_order(self, turn: int, order: _StepOrder) -> None:
        key = f"result/{turn}/{self.rank}"
        try:
            with reported_alone(order.folder, self.rank):
                self._put(key, self._perform(order))
        except SwiftError as error:
            with suppress(RuntimeError):
                self._put(key, _Exit(error.exit_code, f"rank {self.rank} ended the job."))
            raise

    def _post(self, message: object) -> None:
        self._put(f"message/{self._store.add('messages', 1)}", (self.rank, message))
