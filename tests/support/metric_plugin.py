"""Metrics and rewards for the tests. A row's column `fault` says how `faulty` fails on it."""

import asyncio
import os
import re
import time
from pathlib import Path

from swift.metrics import EvalMetrics, eval_metrics_map
from swift.rewards import orms


def faulty(response, label, fault=None):  # definition
    match fault:
        case "sleeps":
            time.sleep(600)  # sleeps
        case "holds the GIL":
            if note := os.environ.get("METRIC_PID"):
                Path(note).write_text(str(os.getpid()))
            re.match(r"(a+)+b", "a" * 99)  # holds the GIL
        case "raises":
            raise KeyError(response)  # raises
        case "crashes":
            os.abort()  # crashes
    return {"NaN": float("nan"), "text": "1", "list": [1], "name": {"rows": 1}}.get(fault, 1)


async def lengths(response, label, **columns):
    await asyncio.sleep(0)
    return {"length": len(response), "weight": columns["weight"]}


class Distinct(EvalMetrics):
    keys = ("distinct",)

    def compute_metrics(self, eval_prediction):
        return {"distinct": len({*eval_prediction.predictions})}


def signed(completions, solution, messages, trainer_state, **columns):
    assert messages[0][-1]["content"] == completions[0]
    assert trainer_state.global_step >= 0
    return [
        None if right is None else 1 if text == right else -1 for text, right in zip(completions, solution, strict=True)
    ]


async def weighted(completions, weight):
    return weight


eval_metrics_map |= {"faulty": faulty, "lengths": lengths, "whole": Distinct}
orms |= {"signed": signed, "weighted": weighted}
