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
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from swift.config.errors import first_line
from swift.config.rlhf.arguments import RLHFArguments
from swift.llm.model.loading.overrides import ModelOverrides
from swift.llm.model.loading.source import ModelSource
from swift.ray.lockstep import stacks
from swift.ray.lockstep.snapshot import Frame
from swift.rewards import orms, rm_plugins
from swift.rewards.rm_plugin import RewardTemplate

WHERE_ARE_YOU = signal.SIGUSR1  # The process answers with its stack in its log, and with the call that it is in.
_running: ContextVar[int | None] = ContextVar("running", default=None)


@dataclass(frozen=True)
class Reward:
    key: str  # It is registered under this name.
    name: str  # It is logged under this one.
    place: str  # This is the file and line of its definition.
    is_async: bool = False
    model: ModelSource | None = None


@dataclass(frozen=True)
class RewardSetup:
    rewards: tuple[Reward, ...]
    plugins: ModelOverrides
    args: RLHFArguments


@dataclass(frozen=True)
class RewardCall:
    number: int
    reward: int
    completions: list[str]
    columns: Mapping[str, Any]  # Each has a value for every completion.
    trainer_state: object


@dataclass(frozen=True)
class RewardOutcome:
    number: int | None  # It is None for the process's start.
    values: tuple[float, ...] = ()
    fault: str = ""  # This completes a sentence about the reward.
    place: str = ""
    is_stall: bool = False


@dataclass(frozen=True)
class Blocking:
    number: int | None


def place_in(stack: Iterable[Frame]) -> str:
    """The innermost line that is neither a library's nor this module's."""
    own = (
        frame for frame in stack if not frame.library and frame.file != __file__ and "child_process" not in frame.file
    )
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
        functions = {}
        for index in indices:
            try:
                setup.plugins.run_plugins()
                functions[index] = _build(setup.rewards[index], setup.args)
            except Exception as error:
                failed = _raised(None, error)
                return parent.send(
                    RewardOutcome(None, fault=f"{setup.rewards[index].name} {failed.fault}", place=failed.place)
                )
        parent.send(RewardOutcome(None))
        if setup.rewards[indices[0]].is_async:
            asyncio.run(_serve_many(parent, functions, setup.args.stall_timeout))
        while True:
            call = parent.recv()
            try:
                parent.send(_checked(call, functions[call.reward](call)))
            except (Exception, SystemExit) as error:
                parent.send(_raised(call.number, error))
    return None


def _outlast_sigterm(own: int, number: int, _: object) -> None:
    """A scheduler signals all of a job's processes, and the driver decides. A reward's own children must still end."""
    if os.getpid() != own:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


async def _serve_many(parent: Connection, functions: Mapping[int, Callable[[RewardCall], Any]], timeout: float) -> None:
    async def run(call: RewardCall) -> RewardOutcome:
        _running.set(call.number)
        try:
            return _checked(call, await functions[call.reward](call))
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


def _build(reward: Reward, args: RLHFArguments) -> Callable[[RewardCall], Any]:
    if reward.model:
        return _build_model(reward.model, rm_plugins[reward.key], args)
    function = orms[reward.key]
    if isinstance(function, type):
        takes = inspect.signature(function).parameters
        takes_args = "args" in takes and takes["args"].kind != inspect.Parameter.VAR_POSITIONAL
        function = function(args=args) if takes_args or "kwargs" in takes else function()
    return lambda call: function(call.completions, **_accepted(function, call))


def _accepted(function: Any, call: RewardCall) -> dict[str, Any]:
    given, takes = {**call.columns, "trainer_state": call.trainer_state}, inspect.signature(function).parameters
    takes_all = any(one.kind == one.VAR_KEYWORD for one in takes.values())
    return {name: value for name, value in given.items() if name != next(iter(takes)) and (takes_all or name in takes)}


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
            return plugin(rows, **_accepted(plugin, call))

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
