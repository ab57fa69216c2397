"""A file for --external_plugins, with sound and faulty rewards. A row's column `fault` names what they do on it.

Engines import it too. ENGINE_FAULT makes the first one die, stall or keep old weights, or makes all of them slow.
"""

import asyncio
import ctypes
import itertools
import json
import math
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

from swift.plugin import ORM, orms
from swift.rewards import AsyncORM, DefaultRMPlugin, rm_plugins
from swift.utils import get_logger

logger = get_logger()
NOTES = Path(os.environ.get("PLUGIN_NOTES", "."))


def is_first(name):
    try:
        (NOTES / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def note(name, value):
    with (NOTES / name).open("a") as file:
        print(json.dumps(value), file=file)


class Length(ORM):
    def __init__(self):
        logger.info("Built without arguments.")

    def __call__(self, completions, response_token_ids, trainer_state, **kwargs):
        note("calls", {"step": trainer_state.global_step + 1, "completions": completions, **kwargs})
        if trainer_state.global_step + 1 == int(os.environ.get("KILL_AT", 0)) and is_first("killed"):
            roles = json.loads((NOTES / "run/status.json").read_text())["roles"]
            for role in os.environ["KILL"].split():
                os.kill(roles[role]["ranks"][-1]["pid"], signal.SIGKILL)
        return [sum(ids) % 7 / 7 for ids in response_token_ids]


class Chance(AsyncORM):
    async def __call__(self, completions, **kwargs):
        await asyncio.sleep(0)
        return [random.random() * self.args.max_completion_length for _ in completions]


class Faulty(ORM):
    def __call__(self, completions, fault, **kwargs):  # definition
        match fault[0]:
            case "sleeps":
                time.sleep(3600)  # sleeps
            case "holds the GIL":
                ctypes.PyDLL(None).system(b"sleep 3600")  # holds the GIL
            case "raises":
                json.loads("")  # raises
            case "exits":
                ctypes.string_at(0)  # exits
            case "has a child":
                (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,))).start()
                child.join(0.2)
                child.terminate()
                child.join()
            case "exits once" if is_first("exited"):
                os._exit(1)
        odd = {"NaN": [math.nan] * len(completions), "count": [1.0], "text": ["1"] * len(completions)}
        return odd.get(fault[0], [None if fault[0] == "None" else 1.0] * len(completions))


class FaultyAsync(AsyncORM):
    async def __call__(self, completions, fault, **kwargs):
        if fault[0] == "waits":
            await asyncio.Event().wait()  # waits
        if fault[0] == "blocks":
            time.sleep(3600)  # blocks
        await asyncio.sleep(0.5)
        return [2.0] * len(completions)


class Doubled(DefaultRMPlugin):
    def __call__(self, inputs):
        return 2 * super().__call__(inputs)


def flat_on_even_rows(completions, number):
    return [index * (number[0] % 2) for index in range(len(completions))]


orms.update(length=Length, chance=Chance, faulty=Faulty, faulty_async=FaultyAsync, flat=flat_on_even_rows)
rm_plugins["doubled"] = Doubled

if sys.argv[0].endswith("server.py") and (FAULT := os.environ.get("ENGINE_FAULT")):
    from swift.llm.infer.engines.local.generation import Generation
    from swift.llm.infer.engines.local.updates import UpdatableModel

    add, update, updates = Generation.add, UpdatableModel.update, itertools.count(1)
    state = {"updates": 0, "finished": 0}

    def faulty_update(self, *arguments):
        state.update(updates=next(updates), finished=0)
        if not (state["updates"] == 2 and "stale" in FAULT and is_first("stale")):
            update(self, *arguments)

    def faulty_add(self, *arguments):
        time.sleep(0.15 * ("slow" in FAULT and state["updates"] == 1))
        if state["finished"] == 3 and state["updates"] == 2:
            time.sleep(0.2)  # The answers that are finished leave first.
            if "die" in FAULT and is_first("died"):
                os.kill(os.getpid(), signal.SIGKILL)
            if "stall" in FAULT and is_first("stalled"):
                time.sleep(3600)
        add(self, *arguments)
        if self.done and self.sampling.seed:
            state["finished"] += 1
            note("finished", self.sampling.seed)

    Generation.add, UpdatableModel.update = faulty_add, faulty_update
