"""Puts all of a job's engines behind one call, which spreads requests, restarts engines and retries."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

from swift.llm.infer.engines.backends import Backend
from swift.llm.infer.messages import Answer, Piece, Request, RequestError
from swift.llm.infer.supervision.faults import EngineError, Fault
from swift.llm.infer.supervision.replica import AttemptFailure, Hosts, Replica, RequestAttempt, SupervisionSettings

SET_ASIDE = "request_set_aside"
_MOST_DROPS = 3
_RESET_RESTARTS_AFTER = 3600.0
_LONGEST_LINE = 2**22


@dataclass
class EnginePool:
    replicas: list[Replica]
    replica_capacity: int
    settings: SupervisionSettings
    _set_aside: dict[int, str] = field(default_factory=dict)
    _waiting: deque[tuple[RequestAttempt, asyncio.Future[Replica]]] = field(default_factory=deque)

    @property
    def capacity(self) -> int:
        return self.replica_capacity * len(self.replicas)

    @property
    def waiting(self) -> int:
        return sum(not slot.done() for _, slot in self._waiting)

    async def answer(
        self,
        request: Request,
        on_piece: Callable[[Piece], None] | None = None,
        on_retry: Callable[[], None] | None = None,
    ) -> Answer:
        """A request is not retried once text has gone to `on_piece`, unless `on_retry` can take that back."""
        failed_on, drops, alone = list[Replica](), 0, False
        while not (verdict := self._set_aside.get(_identity(request)) if self._set_aside else None):
            attempt = RequestAttempt(request, on_piece, alone)
            replica, failure = await self._send(attempt, first=bool(failed_on or drops))
            if failure is None:
                return attempt.answer
            if failure == "engine_failed":
                failed_on.append(replica)
            else:
                drops += 1
            if alone and failure == "engine_failed":
                self._set_aside[_identity(request)] = (
                    f"set aside, since it has brought the engine down twice: it {attempt.why}."
                )
                for replica in failed_on if self.settings.serves_clients else ():
                    replica.counted_restarts -= 1
            elif drops == _MOST_DROPS or (on_piece and not on_retry and (attempt.answer.text or attempt.answer.tokens)):
                raise RequestError(f"the engine gave no whole answer: {attempt.why}.", 500)
            elif on_retry:
                on_retry()
            # A suspect is retried alone in an engine, so that it is not blamed for another request's fault.
            # A rollout cannot do without any request, so its own stay together, and only the restarts are counted.
            alone = request.group is None and (alone or attempt.suspect or len(failed_on) > 1)
        raise RequestError(verdict, 500, SET_ASIDE)

    def dispatch(self) -> None:
        while self._waiting:
            attempt, slot = self._waiting[0]
            if not slot.done():
                free = [replica for replica in self.replicas if replica.ready and self._admits(replica, attempt)]
                if not free:
                    return
                replica = min(free, key=lambda one: (not one.has_group(attempt.request.group), len(one.attempts)))
                replica.attempts.add(attempt)
                slot.set_result(replica)
            self._waiting.popleft()

    def _admits(self, replica: Replica, attempt: RequestAttempt) -> bool:
        others = replica.attempts
        return not others or (
            not attempt.alone and len(others) < self.replica_capacity and not next(iter(others)).alone
        )

    async def _send(self, attempt: RequestAttempt, first: bool) -> tuple[Replica, AttemptFailure | None]:
        slot: asyncio.Future[Replica] = asyncio.Future()
        self._waiting.insert(0 if first else len(self._waiting), (attempt, slot))
        try:
            self.dispatch()
            return (chosen := await slot), await chosen.send(attempt)
        finally:
            for replica in self.replicas:
                replica.attempts.discard(attempt)
            self.dispatch()


def _identity(request: Request) -> int:
    """A prompt is not blamed for a constraint that another request has put on it."""
    return hash((request.prompt, request.sampling.grammar, request.sampling.logit_bias))


@asynccontextmanager
async def running(
    backend: Backend,
    hosts: Hosts,
    count: int,
    settings: SupervisionSettings,
    warmups: Sequence[Request],
    report: Callable[[Fault], None],
) -> AsyncIterator[EnginePool]:
    """Yields once all engines are ready. An engine that cannot be kept going ends the block with an `EngineError`."""

    async def supervise(replica: Replica, started: asyncio.Event) -> None:
        if fault := await replica.start(warmups):
            raise EngineError(fault, "It never answered a request, so it is not started again.")
        started.set()
        while True:
            if fault is None:
                replica.ready = True
                pool.dispatch()
                since, fault = time.monotonic(), await replica.monitor()
                assert fault is not None
                if time.monotonic() - since >= _RESET_RESTARTS_AFTER:
                    replica.counted_restarts = 0
            for attempt in replica.attempts:
                attempt.settle("engine_failed")
            try:
                await asyncio.sleep(0.1)  # This lets a request that was just set aside take back its restarts.
            except asyncio.CancelledError:  # That request was the job's last, and its fault is still worth a report.
                report(fault)
                raise
            if replica.counted_restarts >= settings.max_restarts:
                verdict = f"It has been restarted {settings.max_restarts} times, which is --max_restarts."
                raise EngineError(fault, verdict)
            replica.restarts, replica.counted_restarts = replica.restarts + 1, replica.counted_restarts + 1
            report(fault)
            fault = await replica.start(warmups)

    # A kept-alive connection would now and then be closed by the server just as it is reused.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=_LONGEST_LINE)
    async with http:
        replicas = [Replica(number, backend, hosts, http, settings) for number in range(count)]
        pool = EnginePool(replicas, backend.capacity, settings)
        try:
            async with asyncio.TaskGroup() as group:
                events = [asyncio.Event() for _ in pool.replicas]
                supervisors = [group.create_task(supervise(*pair)) for pair in zip(pool.replicas, events, strict=True)]
                for event in events:
                    await event.wait()
                yield pool
                for supervisor in supervisors:
                    supervisor.cancel()
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
