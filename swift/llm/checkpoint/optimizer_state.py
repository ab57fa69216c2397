"""Optimizer state on disk, by parameter name and offset, so that any engine on any number of ranks can read it.

Each rank writes one safetensors file. A key is `SLOT/OFFSET/PARAMETER`: a flat run of that slot's values for that
parameter, starting at element OFFSET. The slots are the optimizer's own, and `master` for float32 weights.

8-bit state is scaled in blocks, which cannot be cut anew. It is saved whole, in a file that is named for the layout.

A plug-in's optimizer may also keep numbers, factors and values for whole groups. Those go into
`extra-RANK.safetensors`, whose metadata holds them as JSON and refers to the tensors among them by key.
"""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.optim import Optimizer

from swift.config.errors import UsageError
from swift.llm.checkpoint.format import OPTIMIZER
from swift.llm.parallel.engines.base import Shard

logger = logging.getLogger(__name__)

_MASTER, _STEP, _TENSOR = "master", "step", "$tensor"
EXTRA_FORMAT_VERSION = 1


def copy_state(
    optimizer: Optimizer, shards: list[Shard], masters: bool, rank: int, of_plugin: bool = False
) -> Callable[[Path], None]:
    """Returns a writer for the copy. `masters` keeps the float32 weights too, where the checkpoint's are rounded."""
    tensors = {}
    others: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for shard in shards:
        slots = {} if _is_8bit(optimizer) else dict(optimizer.state.get(shard.owner, {}))
        slots |= {_MASTER: shard.owner} if masters else {}
        for slot, value in slots.items():
            if of_plugin and not (torch.is_tensor(value) and _kind(value) == _kind(shard.owner)):
                others[shard.name][slot] = value
            elif torch.is_tensor(value):
                part = value if slot == _STEP else shard.view(value)
                tensors[f"{slot}/{shard.offset}/{shard.name}"] = part.to("cpu", copy=True)
    files = {f"rank-{rank}.safetensors": tensors}
    if _is_8bit(optimizer):
        files[_file_of_8bit(shards)] = {
            f"{index}/{slot}": torch.as_tensor(value).to("cpu", copy=True)
            for index, owner in enumerate(_owners(shards))
            for slot, value in optimizer.state.get(owner, {}).items()
        }

    extra = _extra_state(optimizer, others) if of_plugin else None

    def write(checkpoint: Path) -> None:
        (checkpoint / OPTIMIZER).mkdir()
        for name, content in files.items():
            save_file(content, checkpoint / OPTIMIZER / name)
        if extra:
            save_file(extra[0], checkpoint / OPTIMIZER / f"extra-{rank}.safetensors", extra[1])

    return write


def restore_whole(optimizer: Optimizer, shard: Shard, slots: dict[str, Any]) -> None:
    """Cuts the shard's state from that of its whole parameter."""
    state = optimizer.state[shard.owner]
    for slot, value in slots.items():
        if slot == _STEP:
            state[slot] = _as_step(optimizer, shard, torch.tensor(float(value)))
            continue
        if slot not in state:
            state[slot] = torch.zeros_like(shard.owner)
        shard.view(state[slot]).copy_(value.reshape(-1)[shard.offset : shard.offset + shard.length])


def load_state(optimizer: Optimizer, shards: list[Shard], checkpoint: Path) -> None:
    if _is_8bit(optimizer):
        _load_8bit(optimizer, shards, checkpoint)
    for path in (extras := sorted((checkpoint / OPTIMIZER).glob("extra-*.safetensors"))):
        _load_extra(optimizer, shards, path)
    with ExitStack() as stack:
        runs: dict[str, dict[str, list[tuple[int, Any, str]]]] = defaultdict(lambda: defaultdict(list))
        for path in sorted((checkpoint / OPTIMIZER).glob("rank-*.safetensors")):
            file = stack.enter_context(safe_open(path, "pt"))
            for key in file.keys():  # noqa: SIM118
                slot, offset, name = key.split("/", 2)
                runs[name][slot].append((int(offset), file, key))
        for shard in shards:
            if runs and shard.name not in runs and not extras:
                raise UsageError(f"{checkpoint} holds no optimizer state for {shard.name}. Is it of another model?")
            for slot, parts in runs.get(shard.name, {}).items():
                _restore(optimizer, shard, slot, parts, checkpoint)


def _kind(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _extra_state(optimizer: Optimizer, by_name: dict[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    tensors: dict[str, torch.Tensor] = {}

    def refer_to(value: Any) -> dict[str, Any]:
        if not torch.is_tensor(value):
            raise UsageError(
                f"The optimizer's state holds a {type(value).__name__}, and only tensors, numbers, lists and dicts "
                "can be saved. Change the plug-in, or add --save_only_model true."
            )
        tensors[key := str(len(tensors))] = value.detach().to("cpu", copy=True).contiguous()
        return {_TENSOR: key, "on_host": value.is_cpu}

    groups = [
        {name: value for name, value in group.items() if isinstance(value, int | float | torch.Tensor)}
        for group in optimizer.param_groups
    ]
    text = json.dumps({"state": by_name, "groups": groups}, default=refer_to)
    return tensors, {"format_version": str(EXTRA_FORMAT_VERSION), "values": text}


def _load_extra(optimizer: Optimizer, shards: list[Shard], path: Path) -> None:
    def resolved(value: dict[str, Any]) -> Any:
        if _TENSOR not in value:
            return value
        return file.get_tensor(value[_TENSOR]).to("cpu" if value["on_host"] or not shards else shards[0].owner.device)

    with safe_open(path, "pt") as file:
        if (version := int(file.metadata()["format_version"])) > EXTRA_FORMAT_VERSION:
            raise UsageError(f"{path} has format {version}. Upgrade swift-lockstep to read it.")
        extra = json.loads(file.metadata()["values"], object_hook=resolved)
    if len(extra["groups"]) != len(optimizer.param_groups):
        raise UsageError(f"{path} is of an optimizer with other parameter groups. Add --resume_only_model true.")
    for shard in shards:
        optimizer.state[shard.owner].update(extra["state"].get(shard.name, {}))
    for group, saved in zip(optimizer.param_groups, extra["groups"], strict=True):
        group.update(saved | {"share_of_rate": group["share_of_rate"]})


def _is_8bit(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("bitsandbytes")


def _owners(shards: list[Shard]) -> list[torch.Tensor]:
    return list(dict.fromkeys(shard.owner for shard in shards))


def _file_of_8bit(shards: list[Shard]) -> str:
    layout = [(shard.name, shard.offset, shard.length, shard.start, tuple(shard.owner.shape)) for shard in shards]
    return f"8bit-{hashlib.sha256(repr(layout).encode()).hexdigest()[:16]}.safetensors"


def _load_8bit(optimizer: Optimizer, shards: list[Shard], checkpoint: Path) -> None:
    if not (path := checkpoint / OPTIMIZER / _file_of_8bit(shards)).is_file():
        logger.warning("8-bit optimizer state cannot move to another engine or number of shards, so it starts afresh.")
        return
    owners = _owners(shards)
    for key, value in load_file(path).items():
        index, slot = key.split("/")
        owner = owners[int(index)]
        optimizer.state[owner][slot] = int(value) if slot == _STEP else value.to(owner.device, copy=True)


def _as_step(optimizer: Optimizer, shard: Shard, step: torch.Tensor) -> torch.Tensor:
    return step.to(shard.owner.device if optimizer.defaults.get("fused") else "cpu", copy=True)


def _restore(
    optimizer: Optimizer, shard: Shard, slot: str, parts: list[tuple[int, Any, str]], checkpoint: Path
) -> None:
    state = optimizer.state[shard.owner]
    if slot == _STEP:
        _, file, key = parts[0]
        state[_STEP] = _as_step(optimizer, shard, file.get_tensor(key))
        return
    if slot != _MASTER and slot not in state:
        state[slot] = torch.zeros_like(shard.owner)
    target = shard.view(shard.owner if slot == _MASTER else state[slot])
    filled = 0
    for offset, file, key in parts:
        saved = file.get_slice(key)
        first, last = max(offset, shard.offset), min(offset + saved.get_shape()[0], shard.offset + shard.length)
        if first < last:
            target[first - shard.offset : last - shard.offset] = saved[first - offset : last - offset]
            filled += last - first
    if filled != shard.length:
        raise UsageError(f"{checkpoint} holds only part of {slot} for {shard.name}. Is it of another model?")
