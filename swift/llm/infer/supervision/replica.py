"""One engine: the requests in it, and the watch over it."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import aiohttp

from swift.config.errors import UsageError
from swift.config.infer import ServingFlags
from swift.llm.infer.engines.backends import Backend
from swift.llm.infer.messages import Answer, Piece, Request, RequestError
from swift.llm.infer.supervision.faults import Fault, root_error

_LOOK_EVERY = 0.5
_PING = aiohttp.ClientTimeout(total=2)
_LAST_WORDS = 1.5  # For an engine that has broken a connection to die of the same cause.

Loss = Literal["dropped", "engine_failed"]


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str


@dataclass(frozen=True)
class Vitals:
    """Of an engine's processes on one node."""

    node: str
    ending: str | None = None
    """How they ended."""
    is_users_mistake: bool = False
    effort: float = 0.0
    """Seconds in which they were seen working."""


@dataclass(frozen=True)
class Remains:
    node: str
    log: str
    last_words: str
    stacks: tuple[str, ...] = ()


class Hosts(Protocol):
    """Where engines' processes live."""

    def start(self, replica: int) -> Awaitable[Endpoint]:
        """Ends what is left of the replica first."""

    def look(self, replica: int) -> Awaitable[list[Vitals]]: ...

    def end(self, replica: int, with_stacks: bool) -> Awaitable[list[Remains]]: ...


@dataclass(eq=False)
class Flight:
    """One try at a request."""

    request: Request
    on_piece: Callable[[Piece], None] | None = None
    alone: bool = False
    answer: Answer = field(default_factory=Answer)
    began: float = 0.0
    heard: float = 0.0
    broke: float | None = None
    why: str = "no reply came"
    suspect: bool = False
    outcome: asyncio.Future[Loss | None] = field(default_factory=asyncio.Future)

    def settle(self, outcome: Loss | RequestError | None) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(outcome) if isinstance(outcome, Exception) else self.outcome.set_result(outcome)


class Replica:
    def __init__(
        self, number: int, backend: Backend, hosts: Hosts, http: aiohttp.ClientSession, flags: ServingFlags
    ) -> None:
        self.number, self.ready, self.restarts = number, False, 0
        self.charged = 0
        """The restarts that count towards the limit."""
        self.flights: set[Flight] = set()
        self._backend, self._hosts, self._http, self._flags = backend, hosts, http, flags
        self._endpoint = Endpoint("", "")
        self._silence = 0.0
        self._newest_finished = 0.0  # When it began.

    async def start(self, trials: Sequence[Request]) -> Fault | None:
        """It is ready only once it has answered them."""
        self._endpoint, self._silence = await self._hosts.start(self.number), 0.0
        if fault := await self._wait_for_the_server():
            return fault
        for trial in trials:
            self.flights.add(flight := Flight(trial))
            flying = asyncio.ensure_future(self.fly(flight))
            try:
                fault = await self.watch(until=flying.done)
                if not fault and await flying:
                    raise RequestError(flight.why)
            except RequestError as error:
                fault = await self._fault("engine_died", f"failed its first request: {str(error).rstrip('.')}")
            finally:
                flying.cancel()
                self.flights.discard(flight)
            if fault:
                return fault
        return None

    async def fly(self, flight: Flight) -> Loss | None:
        flight.began = flight.heard = time.monotonic()
        reading = asyncio.ensure_future(self._read(flight))
        try:
            return await flight.outcome
        finally:
            reading.cancel()  # Which closes the connection, and so frees the place in the engine.

    async def watch(self, until: Callable[[], bool] = lambda: False) -> Fault | None:
        before, patience = time.monotonic(), self._flags.stall_timeout
        while not until():
            await asyncio.sleep(_LOOK_EVERY if self.ready else _LOOK_EVERY / 10)
            if fault := await self._death(await self._hosts.look(self.number)):
                return fault
            status, now = await self._ping(), time.monotonic()
            if status not in (200, None):
                await asyncio.sleep(_LAST_WORDS)
                return await self._fault("engine_died", f"has failed its own health check ({status})")
            # Summed, since impatient clients may leave before the deadline. Capped, since we may have been suspended.
            if self.flights or status is None:
                self._silence += min(now - before, _LOOK_EVERY + 3)
            before = now
            if self._silence > patience:
                return await self._fault("stall", f"has produced no token for {patience:g} s (--stall_timeout)")
            for flight in self.flights if status == 200 else ():
                overtaken = now - flight.heard > patience and self._newest_finished > flight.began > 0
                if overtaken or now - (flight.broke or now) > _LAST_WORDS:
                    flight.settle("dropped")
        return None

    async def _wait_for_the_server(self) -> Fault | None:
        began = worked = time.monotonic()
        effort = 0.0
        while await self._ping() != 200:
            await asyncio.sleep(_LOOK_EVERY / 2)
            if fault := await self._death(vitals := await self._hosts.look(self.number)):
                return fault
            now, total = time.monotonic(), sum(one.effort for one in vitals)
            if total != effort:
                worked, effort = now, total
            if now - worked > self._flags.stall_timeout:
                return await self._fault(
                    "stall", f"has done no work for {now - worked:.0f} s while starting (--stall_timeout)"
                )
            if now - began > self._flags.ddp_timeout:
                return await self._fault("stall", f"has not started in {now - began:.0f} s (--ddp_timeout)")
        return None

    async def _ping(self) -> int | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._http.get(f"{self._endpoint.url}/health", timeout=_PING) as response:
                return response.status
        return None

    async def _death(self, vitals: list[Vitals]) -> Fault | None:
        if (dead := next((one for one in vitals if one.ending), None)) is None:
            return None
        fault = await self._fault("engine_died", f"on {dead.node} {dead.ending}")
        if dead.is_users_mistake:
            raise UsageError(next(reversed(fault.evidence), fault.summary))
        return fault

    async def _fault(self, kind: Literal["engine_died", "stall"], what: str) -> Fault:
        """Ends the engine."""
        self.ready, flights = False, sorted(self.flights, key=lambda flight: flight.began)
        remains = await self._hosts.end(self.number, with_stacks=kind == "stall")
        telling = next(
            (one for one in remains if "Traceback" in one.last_words), next(iter(remains), Remains("", "", ""))
        )
        evidence = [line for one in remains for line in one.stacks] or root_error(telling.last_words)
        # What kills an engine mostly does so before its first token.
        unproven = [flight for flight in flights if not flight.answer.texts]
        for flight in flights:
            flight.suspect, flight.why = flight in unproven or len(flights) == 1, what
        rows = tuple(flight.request.label for flight in flights)
        log = f"{telling.log} on {telling.node}" if len(remains) > 1 else telling.log
        return Fault(kind, f"Engine {self.number} {what}.", tuple(evidence), rows, log)

    async def _read(self, flight: Flight) -> None:
        route, body = self._backend.ask(flight.request, streaming=flight.on_piece is not None)
        headers = {"Authorization": f"Bearer {self._endpoint.key}"}
        try:
            async with self._http.post(self._endpoint.url + route, json=body, headers=headers) as response:
                if response.status != 200:
                    raise _refusal(await response.text(), response.status)
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        self._take(flight, json.loads(line[6:]))
            if flight.answer.finish_reason:
                self._newest_finished = max(self._newest_finished, flight.began)
                return flight.settle(None)
            flight.why = "its reply broke off"
        except RequestError as error:
            if error.status < 500:
                self._silence = 0.0
                return flight.settle(error)
            flight.why = str(error)
        except (aiohttp.ClientError, ValueError, LookupError, TypeError) as error:
            flight.why = f"its reply broke off ({type(error).__name__})"
        flight.broke = time.monotonic()  # The watch decides whether the engine has failed, or only this reply.
        return None

    def _take(self, flight: Flight, event: dict[str, Any]) -> None:
        if "error" in event:
            raise _refusal(json.dumps(event), 500)
        piece, most = self._backend.read(event), flight.request.sampling.logprobs
        if piece.tokens:  # vLLM adds the chosen token to the likeliest.
            piece = replace(piece, tokens=tuple(replace(token, top=token.top[:most]) for token in piece.tokens))
        if piece.finish_reason and piece.ids:
            piece = replace(piece, text=_last_text(flight, piece))
        piece = replace(piece, text=_without(flight.request.hidden, piece.text))
        flight.answer.add(piece)
        flight.heard, self._silence = time.monotonic(), 0.0
        if flight.on_piece:
            flight.on_piece(piece)


def _last_text(flight: Flight, last: Piece) -> str:
    """As transformers gives it. vLLM withholds text that ends in half a character, and may spell out the stop token."""
    request, ids, text = flight.request, [*flight.answer.ids, *last.ids], last.text
    is_ended = last.finish_reason == "stop"
    if request.decode is None or (is_ended and ids[-1] not in request.sampling.stop_token_ids):
        return text
    text = text.removesuffix(request.decode(ids[-1:])) if is_ended else text
    whole = _without(request.hidden, request.decode(ids[: len(ids) - is_ended]))
    shown = flight.answer.text + _without(request.hidden, text)
    return text + whole[len(shown) :] if whole.startswith(shown) and whole.endswith("\ufffd") else text


def _without(tokens: Sequence[str], text: str) -> str:
    for token in tokens:
        text = text.replace(token, "")
    return text


def _refusal(body: str, status: int) -> RequestError:
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        body, status = error["message"], error["code"] if isinstance(error.get("code"), int) else status
    return RequestError(body[:1000], 400 if status < 500 else 500)
