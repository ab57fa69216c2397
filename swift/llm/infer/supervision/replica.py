"""Sends requests to one engine, and monitors it for exits and stalls."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import aiohttp

from swift.config.errors import UsageError
from swift.llm.infer.engines.backends import Backend, Command
from swift.llm.infer.messages import Answer, Piece, Request, RequestError, Weights
from swift.llm.infer.supervision.faults import Fault, FaultKind, root_error

_POLL_INTERVAL = 0.5
_PING = aiohttp.ClientTimeout(total=2)
_EXIT_GRACE = 1.5  # An engine that has broken a connection gets this many seconds to exit for the same cause.

LOST_WEIGHTS = 409  # A rollout server that has been restarted gives this status, and is sent the weights again.

AttemptFailure = Literal["dropped", "engine_failed"]


@dataclass(frozen=True, kw_only=True)
class SupervisionSettings:
    stall_timeout: float
    ddp_timeout: float
    max_restarts: int
    serves_clients: bool  # A server does not count restarts that a bad request caused, so no client can end it.


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str


@dataclass(frozen=True)
class EngineStatus:
    """The state of an engine's processes on one node. `ending` says how they ended, and is None while they run."""

    node: str
    ending: str | None = None
    is_usage_error: bool = False
    busy_seconds: float = 0.0  # The processes have been seen working for this long.


@dataclass(frozen=True)
class EngineOutput:
    node: str
    log: str
    log_tail: str
    stacks: tuple[str, ...] = ()


class Hosts(Protocol):
    """Starts, polls and ends the engines' processes, wherever they run."""

    def start(self, replica: int) -> Awaitable[Endpoint]:
        """Ends what is left of the replica first."""

    def poll(self, replica: int) -> Awaitable[list[EngineStatus]]: ...

    def end(self, replica: int, with_stacks: bool) -> Awaitable[list[EngineOutput]]: ...


@dataclass(eq=False)
class RequestAttempt:
    request: Request
    on_piece: Callable[[Piece], None] | None = None
    alone: bool = False
    answer: Answer = field(default_factory=Answer)
    began: float = 0.0
    last_token_at: float = 0.0
    broken_at: float | None = None
    why: str = "no reply came"
    suspect: bool = False
    outcome: asyncio.Future[AttemptFailure | None] = field(default_factory=asyncio.Future)

    def settle(self, outcome: AttemptFailure | RequestError | None) -> None:
        if self.outcome.done():
            return
        if isinstance(outcome, Exception):
            self.outcome.set_exception(outcome)
        else:
            self.outcome.set_result(outcome)


class Replica:
    def __init__(
        self, number: int, backend: Backend, hosts: Hosts, http: aiohttp.ClientSession, settings: SupervisionSettings
    ) -> None:
        self.number, self.ready, self.restarts = number, False, 0
        self.counted_restarts = 0  # Only these count towards --max_restarts.
        self.attempts: set[RequestAttempt] = set()
        self._backend, self._hosts, self._http, self._settings = backend, hosts, http, settings
        self._endpoint = Endpoint("", "")
        self._silence = 0.0
        self._newest_finished = 0.0  # This is the latest start time of any request that has finished.
        self._changing = asyncio.Lock()
        self._held: Weights | None = None
        self.is_asleep = False
        self._condemned: tuple[FaultKind, str] | None = None
        self.update_seconds = 0.0  # It has spent this long on taking over weights.

    def has_group(self, group: int | None) -> bool:
        return group is not None and any(attempt.request.group == group for attempt in self.attempts)

    def condemn(self, kind: FaultKind, what: str) -> None:
        """Reports a fault that the caller has found. The engine gets no more requests until it has been restarted."""
        self.ready, self._condemned = False, (kind, what)

    async def sleep(self) -> None:
        """The next request wakes the engine. One that cannot sleep is ended, since its memory is needed."""
        if self.is_asleep or not self.ready:
            return
        try:
            await asyncio.wait_for(self._run(self._backend.sleep()), self._settings.stall_timeout)
            self.is_asleep = True
        except (RequestError, aiohttp.ClientError, TimeoutError) as error:
            self.condemn("engine_died", f"did not go to sleep ({str(error) or 'no reply'})")
            await self._hosts.end(self.number, with_stacks=False)

    async def start(self, warmups: Sequence[Request]) -> Fault | None:
        """The engine counts as started only once it has answered the warm-up requests."""
        self._endpoint, self._silence = await self._hosts.start(self.number), 0.0
        self._held, self.is_asleep, self._condemned = None, False, None
        if fault := await self._wait_for_the_server():
            return fault
        for warmup in warmups:
            self.attempts.add(attempt := RequestAttempt(warmup))
            sending = asyncio.ensure_future(self.send(attempt))
            try:
                fault = await self.monitor(until=sending.done)
                if not fault and await sending:
                    raise RequestError(attempt.why)
            except RequestError as error:
                fault = await self._end_with_fault("engine_died", f"failed its first request: {str(error).rstrip('.')}")
            finally:
                sending.cancel()
                self.attempts.discard(attempt)
            if fault:
                return fault
        return None

    async def send(self, attempt: RequestAttempt) -> AttemptFailure | None:
        attempt.began = attempt.last_token_at = time.monotonic()
        attempt.answer.engine = self.number
        reading = asyncio.ensure_future(self._read(attempt))
        try:
            return await attempt.outcome
        finally:
            reading.cancel()  # This closes the connection, which frees the request's slot in the engine.

    async def monitor(self, until: Callable[[], bool] = lambda: False) -> Fault | None:
        before, timeout = time.monotonic(), self._settings.stall_timeout
        while not until():
            await asyncio.sleep(_POLL_INTERVAL if self.ready else _POLL_INTERVAL / 10)
            if self._condemned:
                return await self._end_with_fault(*self._condemned)
            if fault := await self._check_exit(await self._hosts.poll(self.number)):
                return fault
            status, now = await self._ping(), time.monotonic()
            if status not in (200, None):
                await asyncio.sleep(_EXIT_GRACE)
                return await self._end_with_fault("engine_died", f"has failed its own health check ({status})")
            # Silence adds up across requests, since clients may leave early. The cap allows for a suspended driver.
            if self.attempts or status is None:
                self._silence += min(now - before, _POLL_INTERVAL + 3)
            before = now
            if self._silence > timeout:
                return await self._end_with_fault("stall", f"has produced no token for {timeout:g} s (--stall_timeout)")
            for attempt in self.attempts if status == 200 else ():
                overtaken = now - attempt.last_token_at > timeout and self._newest_finished > attempt.began > 0
                if overtaken or now - (attempt.broken_at or now) > _EXIT_GRACE:
                    attempt.settle("dropped")
        return None

    async def _wait_for_the_server(self) -> Fault | None:
        began = worked = time.monotonic()
        busy_seconds = 0.0
        while await self._ping() != 200:
            await asyncio.sleep(_POLL_INTERVAL / 2)
            if fault := await self._check_exit(statuses := await self._hosts.poll(self.number)):
                return fault
            now, total = time.monotonic(), sum(one.busy_seconds for one in statuses)
            if total != busy_seconds:
                worked, busy_seconds = now, total
            if now - worked > self._settings.stall_timeout:
                return await self._end_with_fault(
                    "stall", f"has done no work for {now - worked:.0f} s while starting (--stall_timeout)"
                )
            if now - began > self._settings.ddp_timeout:
                return await self._end_with_fault("stall", f"has not started in {now - began:.0f} s (--ddp_timeout)")
        return None

    async def _ping(self) -> int | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._http.get(f"{self._endpoint.url}/health", timeout=_PING) as response:
                return response.status
        return None

    async def _check_exit(self, statuses: list[EngineStatus]) -> Fault | None:
        if (dead := next((one for one in statuses if one.ending), None)) is None:
            return None
        fault = await self._end_with_fault("engine_died", f"on {dead.node} {dead.ending}")
        if dead.is_usage_error:
            raise UsageError(next(reversed(fault.evidence), fault.summary))
        return fault

    async def _end_with_fault(self, kind: FaultKind, what: str) -> Fault:
        self.ready, attempts = False, sorted(self.attempts, key=lambda attempt: attempt.began)
        outputs = await self._hosts.end(self.number, with_stacks=kind == "stall")
        relevant = max(outputs, key=lambda one: "Traceback" in one.log_tail, default=EngineOutput("", "", ""))
        evidence = [line for one in outputs for line in one.stacks] or root_error(relevant.log_tail)
        # A request that kills an engine mostly does so before its first token.
        for attempt in attempts:
            attempt.suspect, attempt.why = not attempt.answer.texts or len(attempts) == 1, what
        rows = tuple(attempt.request.label for attempt in attempts)
        log = f"{relevant.log} on {relevant.node}" if len(outputs) > 1 else relevant.log
        return Fault(kind, f"Engine {self.number} {what}.", tuple(evidence), rows, log)

    @property
    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._endpoint.key}"}

    async def _prepare(self, weights: Weights | None) -> None:
        """This is part of a request, so the monitor watches it, and a restarted engine catches up by itself."""
        async with self._changing:
            if self.is_asleep:
                await self._run(self._backend.wake())
                self.is_asleep = False
            if weights and weights != self._held:
                began = time.monotonic()
                await self._run(self._backend.update(weights, self._held))
                self._held, self.update_seconds = weights, self.update_seconds + time.monotonic() - began

    async def _run(self, commands: list[Command]) -> None:
        for command in commands:
            url, body = self._endpoint.url + command.route, command.body
            with body.open("rb") if isinstance(body, Path) else nullcontext() as file:
                async with self._http.post(url, data=file, json=None if file else body, headers=self._headers) as reply:
                    text = await reply.text()
            if reply.status != 200 and not command.may_be_refused:
                raise _request_error(f"{command.route} gave {reply.status}: {text}", reply.status)
            self._silence = 0.0

    async def _read(self, attempt: RequestAttempt) -> None:
        route, body = self._backend.ask(attempt.request, streaming=attempt.on_piece is not None)
        try:
            await self._prepare(attempt.request.weights)
            async with self._http.post(self._endpoint.url + route, json=body, headers=self._headers) as response:
                if response.status == LOST_WEIGHTS:
                    self._held = None
                    return attempt.settle("dropped")
                if response.status != 200:
                    raise _request_error(await response.text(), response.status)
                if not attempt.request.sampling.max_tokens:  # A reply without tokens is no stream.
                    self._add_event(attempt, await response.json())
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        self._add_event(attempt, json.loads(line[6:]))
            if attempt.answer.finish_reason:
                self._newest_finished = max(self._newest_finished, attempt.began)
                return attempt.settle(None)
            attempt.why = "its reply broke off"
        except RequestError as error:
            if error.status < 500:
                self._silence = 0.0
                return attempt.settle(error)
            attempt.why = str(error)
        except (aiohttp.ClientError, ValueError, LookupError, TypeError) as error:
            attempt.why = f"its reply broke off ({type(error).__name__})"
        attempt.broken_at = time.monotonic()  # The monitor decides whether the engine has failed, or only this reply.
        return None

    def _add_event(self, attempt: RequestAttempt, event: dict[str, Any]) -> None:
        if "error" in event:
            raise _request_error(json.dumps(event), 500)
        piece, most = self._backend.read(event), attempt.request.sampling.logprobs
        if piece.tokens:  # vLLM adds the chosen token to the likeliest.
            piece = replace(piece, tokens=tuple(replace(token, top=token.top[:most]) for token in piece.tokens))
        if piece.finish_reason and piece.ids:
            piece = replace(piece, text=_last_text(attempt, piece))
        piece = replace(piece, text=_without(attempt.request.hidden, piece.text))
        attempt.answer.add(piece)
        attempt.last_token_at, self._silence = time.monotonic(), 0.0
        is_complete = attempt.request.is_complete
        if piece.finish_reason == "stop" and is_complete and not is_complete(attempt.answer.text):
            raise RequestError("the answer broke off where its schema allows nothing, or is too complex to follow.")
        if attempt.on_piece:
            attempt.on_piece(piece)


def _last_text(attempt: RequestAttempt, last: Piece) -> str:
    """Makes vLLM's last text match transformers': vLLM withholds half a character, and may print the stop token."""
    request, ids, text = attempt.request, [*attempt.answer.ids, *last.ids], last.text
    is_ended = last.finish_reason == "stop"
    if request.decode is None or (is_ended and ids[-1] not in request.sampling.stop_token_ids):
        return text
    text = text.removesuffix(request.decode(ids[-1:])) if is_ended else text
    whole = _without(request.hidden, request.decode(ids[:-1] if is_ended else ids))
    shown = attempt.answer.text + _without(request.hidden, text)
    return text + whole[len(shown) :] if whole.startswith(shown) and whole.endswith("\ufffd") else text


def _without(tokens: Sequence[str], text: str) -> str:
    for token in tokens:
        text = text.replace(token, "")
    return text


def _request_error(body: str, status: int) -> RequestError:
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        body, status = error["message"], error["code"] if isinstance(error.get("code"), int) else status
    return RequestError(body[:1000], 400 if status < 500 else 500)
