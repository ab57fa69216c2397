"""Reads the `optimizer.pt` of transformers' Trainer or ms-swift, which numbers its parameters and names none."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_pt_utils import get_parameter_names

from swift.config.errors import first_line
from swift.llm.checkpoint.optimizer_state import restore_whole
from swift.llm.model.parameters import full_shape
from swift.llm.model.structure import parts_of
from swift.llm.parallel.engines.base import Shard

logger = logging.getLogger(__name__)

# transformers' Trainer exempts these from weight decay.
_NO_DECAY = [r"bias", r"layernorm", r"rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]
_SLOTS = ("step", "exp_avg", "exp_avg_sq")


def load_foreign_state(model: Any, optimizer: torch.optim.Optimizer, shards: list[Shard], path: Path) -> None:
    try:
        if not isinstance(optimizer, torch.optim.AdamW):
            raise ValueError("--optim is not torch's AdamW")
        states = _by_name(model, torch.load(path, "cpu", weights_only=True, mmap=True))
    except Exception as error:  # The unpickler has errors of its own, and the file may hold anything.
        logger.warning("The optimizer starts afresh, since %s cannot be used: %s.", path, first_line(error)[:200])
        return
    for shard in shards:
        restore_whole(optimizer, shard, states[shard.name])


def _by_name(model: Any, saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
    groups = [group for group in saved["param_groups"] if group["params"]]
    states = [saved["state"].get(index) for group in groups for index in group["params"]]
    if not any(states) or not all(set(_SLOTS) <= state.keys() for state in states if state):
        raise ValueError("it is not plain AdamW state")
    shapes = {name: full_shape(weight) for name, weight in model.named_parameters() if weight.requires_grad}
    named = [[group.get("param_names", []) for group in groups]]
    for grouping in (*named, *_groupings(model, list(shapes))):
        names = [name for group in grouping for name in group]
        if sorted(names) != sorted(shapes) or [len(g) for g in grouping if g] != [len(g["params"]) for g in groups]:
            continue
        pairs = list(zip(names, states, strict=True))
        if all(state is None or tuple(state["exp_avg"].shape) == shapes[name] for name, state in pairs):
            step = next(state["step"] for state in states if state)
            return {
                name: {slot: state[slot] for slot in _SLOTS} if state else _unused(shapes[name], step)
                for name, state in pairs
            }
    raise ValueError("its parameters are not those that are trained here")


def _groupings(model: Any, names: list[str]) -> Iterator[list[list[str]]]:
    """Yields the ways in which those programs sort parameters into groups."""
    decayed = set(get_parameter_names(model, [torch.nn.LayerNorm], _NO_DECAY))
    parts = parts_of(model)
    part_of = {name: parts[weight] for name, weight in model.named_parameters()}
    yield [[name for name in names if (name in decayed) == decays] for decays in (True, False)]
    yield [names]
    for order in (True, False), (False, True):
        yield [
            [name for name in names if (part_of[name], name in decayed) == (part, decays)]
            for part in ("vit", "aligner", "llm")
            for decays in order
        ]


def _unused(shape: tuple[int, ...], step: Any) -> dict[str, Any]:
    """Returns the state of a parameter that never had a gradient."""
    return {"step": step, "exp_avg": torch.zeros(shape), "exp_avg_sq": torch.zeros(shape)}
