"""A process that runs rewards. It holds nothing of the job, so it can be killed at any time."""

import asyncio
import faulthandler
import inspect
import logging
import math
import os
import signal
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar

from swift.config.errors import UsageError, first_line
from swift.config.rlhf.arguments import RLHFArguments
from swift.llm.model.loading.overrides import ModelOverrides
from swift.llm.model.loading.source import ModelSource
from swift.ray.lockstep import stacks
from swift.ray.lockstep.snapshot import Frame
from swift.rewards import orms, rm_plugins
from swift.rewards.rm_plugin import RewardTemplate
from swift.system.processes import die_with_parent

WHERE_ARE_YOU = signal.SIGUSR1  # The process answers with its stack in its log, and with the call that it is in.
_CALLERS = tuple(f"{Path(__file__).parents[2] / name}/" for name in ("pipelines", "system"))
_running: ContextVar[int | None] = ContextVar("running", default=None)


@dataclass(frozen=True)
class Reward:
    key: str  # It is registered under this name.
    name: str  # It is logged under this one.
    place: str  # This is the file and line of its definition.
    is_async: bool = False
    model: ModelSource | None = None

    noun: ClassVar[str] = "reward"

    def build(self, args: RLHFArguments) -> Callable[["RewardCall"], Any]:
        if self.model:
            return _build_model(self.model, rm_plugins[self.key], args)
        function = built(orms[self.key], args)
        return lambda call: function(call.completions, **accepted(function, call.named))

    def outcome(self, call: "RewardCall", result: Any) -> "RewardOutcome":
        return _checked(call, result)


@dataclass(frozen=True)
class RewardSetup:
    rewards: tuple[Reward, ...]
    plugins: ModelOverrides
    args: RLHFArguments
    is_tied: bool = False  # The process dies with its parent, since no rank's monitor would end one that hangs.


@dataclass(frozen=True)
class RewardCall:
    number: int
    reward: int
    completions: list[str]
    columns: Mapping[str, Any]  # Each has a value for every completion.
    trainer_state: object

    @property
    def named(self) -> dict[str, Any]:
        return {**self.columns, "trainer_state": self.trainer_state}


@dataclass(frozen=True)
class RewardOutcome:
    number: int | None  # It is None for the process's start.
    values: tuple[float, ...] = ()
    fault: str = ""  # This completes a sentence about the reward.
    place: str = ""
    is_stall: bool = False
    scores: Mapping[str, float] = field(default_factory=dict)  # A metric gives these, in place of `values`.


@dataclass(frozen=True)
class Blocking:
    number: int | None


def described(key: str, registered: Any) -> Reward:
    kind = registered if isinstance(registered, type) else type(registered)
    function = (
        registered
        if inspect.isroutine(registered)
        else next((vars(owner)["__call__"] for owner in kind.__mro__ if "__call__" in vars(owner)), None)
    )
    if function is None:
        raise UsageError(
            f"The reward {key} cannot be called. Give {kind.__name__} a method __call__(completions, **kwargs)."
        )
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = registered.__name__ if hasattr(registered, "__name__") else kind.__name__
    place = f"{code.co_filename}:{code.co_firstlineno}" if code else key
    return Reward(key, name if name.isidentifier() else key, place, inspect.iscoroutinefunction(function))


def built(registered: Any, args: object) -> Any:
    """A class is instantiated, with the job's flags if it takes them."""
    if not isinstance(registered, type):
        return registered
    takes = inspect.signature(registered).parameters
    takes_args = "args" in takes and takes["args"].kind != inspect.Parameter.VAR_POSITIONAL
    return registered(args=args) if takes_args or "kwargs" in takes else registered()


def accepted(function: Any, given: Mapping[str, Any], positional: int = 1) -> dict[str, Any]:
    """Returns those of `given` that the function takes by name, after its first `positional` arguments."""
    takes = inspect.signature(function).parameters
    takes_all, taken = any(one.kind == one.VAR_KEYWORD for one in takes.values()), list(takes)[:positional]
    return {name: value for name, value in given.items() if name not in taken and (takes_all or name in takes)}


def place_in(stack: Iterable[Frame]) -> str:
    """The innermost line that is neither a library's nor of the code that calls the reward."""
    own = (frame for frame in stack if not frame.library and not frame.file.startswith(_CALLERS))
    return next((f"{frame.file}:{frame.line}" for frame in own), "")


def no_answer(seconds: float) -> str:
    return f"gave no answer in {seconds:g} s (--stall_timeout)"


def serve(parent: Connection) -> None:
    signal.signal(WHERE_ARE_YOU, lambda *_: parent.send(Blocking(_running.get())))
    faulthandler.register(WHERE_ARE_YOU, chain=True)
    faulthandler.enable()
    signal.signal(signal.SIGTERM, partial(_outlast_sigterm, os.getpid()))
    logging.basicConfig(level=logging.INFO)
    with suppress(EOFError, ConnectionError):
        setup, indices = parent.recv()
        if setup.is_tied:
            die_with_parent()
        functions = {}
        for index in indices:
            try:
                setup.plugins.run_plugins()
                functions[index] = setup.rewards[index].build(setup.args)
            except Exception as error:
                failed = _raised(None, error)
                return parent.send(
                    RewardOutcome(None, fault=f"{setup.rewards[index].name} {failed.fault}", place=failed.place)
                )
        parent.send(RewardOutcome(None))
        if setup.rewards[indices[0]].is_async:
            asyncio.run(_serve_many(parent, functions, setup))
        while True:
            call = parent.recv()
            try:
                parent.send(setup.rewards[call.reward].outcome(call, functions[call.reward](call)))
            except (Exception, SystemExit) as error:
                parent.send(_raised(call.number, error))
    return None


def _outlast_sigterm(own: int, number: int, _: object) -> None:
    """A scheduler signals all of a job's processes, and the driver decides. A reward's own children must still end."""
    if os.getpid() != own:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


async def _serve_many(
    parent: Connection, functions: Mapping[int, Callable[[RewardCall], Any]], setup: RewardSetup
) -> None:
    timeout = setup.args.stall_timeout

    async def run(call: RewardCall) -> RewardOutcome:
        _running.set(call.number)
        try:
            return setup.rewards[call.reward].outcome(call, await functions[call.reward](call))
        except (Exception, SystemExit) as error:
            return _raised(call.number, error)

    async def answer(call: RewardCall) -> None:
        task = asyncio.ensure_future(run(call))
        await asyncio.wait([task], timeout=timeout)
        if task.done() and not task.cancelled():
            return parent.send(task.result())
        parent.send(RewardOutcome(call.number, (), no_answer(timeout), _awaiting(task.get_coro()), is_stall=True))
        task.cancel()
        return None

    async with asyncio.TaskGroup() as calls:
        while True:
            try:
                calls.create_task(answer(await asyncio.to_thread(parent.recv)))
            except (EOFError, ConnectionError):
                os._exit(0)


def _build_model(source: ModelSource, plugin_class: Any, args: RLHFArguments) -> Callable[[RewardCall], Any]:
    import torch

    from swift.llm.model.config import default_dtype
    from swift.llm.model.loading.load import load_model

    on_gpu, source = bool(os.environ.get("CUDA_VISIBLE_DEVICES")), source.here()
    dtype = getattr(torch, args.torch_dtype or default_dtype(source.config(), on_gpu))
    model, tokenizer = load_model(source, dtype, None).eval(), source.tokenizer()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    plugin = plugin_class(model.to(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"), RewardTemplate(tokenizer))

    def score(call: RewardCall) -> Any:
        rows = [dict(zip(call.columns, values, strict=True)) for values in zip(*call.columns.values(), strict=True)]
        with torch.no_grad():
            return plugin(rows, **accepted(plugin, call.named))

    return score


def _checked(call: RewardCall, result: Any) -> RewardOutcome:
    try:
        values = list(result.tolist() if hasattr(result, "tolist") else result)
        numbers = [None if value is None else float(value + 0) for value in values]
    except (TypeError, ValueError, OverflowError):
        return RewardOutcome(call.number, fault=f"returned {result!r:.100}, which is no list of numbers")
    if len(numbers) != len(call.completions):
        return RewardOutcome(
            call.number, fault=f"returned {len(numbers)} values for {len(call.completions)} completions"
        )
    if bad := [value for value in numbers if value is not None and not math.isfinite(value)]:
        return RewardOutcome(
            call.number, fault=f"returned {str(bad[0]).replace('nan', 'NaN')}, where None would leave it out"
        )
    return RewardOutcome(call.number, tuple(math.nan if value is None else value for value in numbers))


def _raised(number: int | None, error: BaseException) -> RewardOutcome:
    traceback.print_exception(error)
    fault = f"raised {type(error).__name__}: {first_line(error)[:300]}".rstrip(".")
    return RewardOutcome(number, fault=fault, place=place_in(stacks.describe_error(error).stack))


def _awaiting(coroutine: Any) -> str:
    places = []
    while frame := getattr(coroutine, "cr_frame", None):
        places.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        coroutine = coroutine.cr_await
    return place_in(stacks.from_places(reversed(places)))
