"""All of a job's engines, behind one call. It spreads requests, restarts engines, and tries again what they lose."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

from swift.config.infer import ServingFlags
from swift.llm.infer.engines.backends import Backend
from swift.llm.infer.messages import Answer, Piece, Request, RequestError
from swift.llm.infer.supervision.faults import EngineError, Fault
from swift.llm.infer.supervision.replica import Flight, Hosts, Loss, Replica

SET_ASIDE = "request_set_aside"
_MOST_DROPS = 3
_FORGOTTEN_AFTER = 3600.0
_LONGEST_LINE = 2**22


@dataclass
class Pool:
    replicas: list[Replica]
    room: int
    """In each replica."""
    forgives: bool = False
    """Restarts that a request is found to have caused do not count, so that no client can end a server."""
    _set_aside: dict[int, str] = field(default_factory=dict)
    _waiting: deque[tuple[Flight, asyncio.Future[Replica]]] = field(default_factory=deque)

    @property
    def capacity(self) -> int:
        return self.room * len(self.replicas)

    @property
    def waiting(self) -> int:
        return sum(not place.done() for _, place in self._waiting)

    async def answer(
        self,
        request: Request,
        on_piece: Callable[[Piece], None] | None = None,
        on_retry: Callable[[], None] | None = None,
    ) -> Answer:
        """Once text has gone to `on_piece` there is no second try, unless `on_retry` can take it back."""
        felled, drops, alone = list[Replica](), 0, False
        while not (verdict := self._set_aside.get(hash(request.prompt)) if self._set_aside else None):
            flight = Flight(request, on_piece, alone)
            replica, loss = await self._fly(flight, first=bool(felled or drops))
            if loss is None:
                return flight.answer
            felled, drops = felled + [replica] * (loss == "engine_failed"), drops + (loss == "dropped")
            if alone and loss == "engine_failed":
                self._set_aside[hash(request.prompt)] = (
                    f"set aside, since it has brought the engine down twice: it {flight.why}."
                )
                for replica in felled if self.forgives else ():
                    replica.charged -= 1
            elif drops == _MOST_DROPS or (on_piece and not on_retry and (flight.answer.text or flight.answer.tokens)):
                raise RequestError(f"the engine gave no whole answer: {flight.why}.", 500)
            elif on_retry:
                on_retry()
            # With an engine to itself, a suspect cannot be blamed for another's doing.
            alone = alone or flight.suspect or len(felled) > 1
        raise RequestError(verdict, 500, SET_ASIDE)

    def dispatch(self) -> None:
        while self._waiting:
            flight, place = self._waiting[0]
            if not place.done():
                free = [replica for replica in self.replicas if replica.ready and self._admits(replica, flight)]
                if not free:
                    return
                (replica := min(free, key=lambda replica: len(replica.flights))).flights.add(flight)
                place.set_result(replica)
            self._waiting.popleft()

    def _admits(self, replica: Replica, flight: Flight) -> bool:
        others = replica.flights
        return not others or (not flight.alone and len(others) < self.room and not next(iter(others)).alone)

    async def _fly(self, flight: Flight, first: bool) -> tuple[Replica, Loss | None]:
        place: asyncio.Future[Replica] = asyncio.Future()
        self._waiting.insert(0 if first else len(self._waiting), (flight, place))
        try:
            self.dispatch()
            return (chosen := await place), await chosen.fly(flight)
        finally:
            for replica in self.replicas:
                replica.flights.discard(flight)
            self.dispatch()


@asynccontextmanager
async def running(
    backend: Backend,
    hosts: Hosts,
    count: int,
    flags: ServingFlags,
    trials: Sequence[Request],
    report: Callable[[Fault], None],
) -> AsyncIterator[Pool]:
    """Yields once all engines are ready. An engine that cannot be kept going ends the block with an `EngineError`."""

    async def keep(replica: Replica, started: asyncio.Event) -> None:
        if fault := await replica.start(trials):
            raise EngineError(fault, "It never answered a request, so it is not started again.")
        started.set()
        while True:
            if fault is None:
                replica.ready = True
                pool.dispatch()
                since, fault = time.monotonic(), await replica.watch()
                replica.charged *= time.monotonic() - since < _FORGOTTEN_AFTER
                assert fault is not None
            for flight in replica.flights:
                flight.settle("engine_failed")
            await asyncio.sleep(0.1)  # For a request that has just been set aside to say so.
            if replica.charged >= flags.max_restarts:
                raise EngineError(fault, f"It has been restarted {flags.max_restarts} times, which is --max_restarts.")
            replica.restarts, replica.charged = replica.restarts + 1, replica.charged + 1
            report(fault)
            fault = await replica.start(trials)

    # A connection that is kept would now and then be closed by the server just as it is used.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=_LONGEST_LINE
    ) as http:
        pool = Pool([Replica(number, backend, hosts, http, flags) for number in range(count)], backend.capacity)
        try:
            async with asyncio.TaskGroup() as group:
                events = [asyncio.Event() for _ in pool.replicas]
                keepers = [group.create_task(keep(*pair)) for pair in zip(pool.replicas, events, strict=True)]
                for event in events:
                    await event.wait()
                yield pool
                for keeper in keepers:
                    keeper.cancel()
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
