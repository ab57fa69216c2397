"""Optimizer state on disk, by parameter name and offset, so that any engine on any number of ranks can read it.

Each rank writes one safetensors file. A key is `SLOT/OFFSET/PARAMETER`: a flat run of that slot's values for that
parameter, starting at element OFFSET. The slots are the optimizer's own, and `master` for float32 weights.

8-bit state is scaled in blocks, which cannot be cut anew. It is saved whole, in a file that is named for the layout.
"""

import hashlib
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

_MASTER, _STEP = "master", "step"


def copy_state(optimizer: Optimizer, shards: list[Shard], masters: bool, rank: int) -> Callable[[Path], None]:
    """Returns a writer for the copy. `masters` keeps the float32 weights too, where the checkpoint's are rounded."""
    tensors = {}
    for shard in shards:
        slots = {} if _is_8bit(optimizer) else dict(optimizer.state.get(shard.owner, {}))
        slots |= {_MASTER: shard.owner} if masters else {}
        for slot, value in slots.items():
            if torch.is_tensor(value):
                part = value if slot == _STEP else shard.view(value)
                tensors[f"{slot}/{shard.offset}/{shard.name}"] = part.to("cpu", copy=True)
    files = {f"rank-{rank}.safetensors": tensors}
    if _is_8bit(optimizer):
        files[_file_of_8bit(shards)] = {
            f"{index}/{slot}": torch.as_tensor(value).to("cpu", copy=True)
            for index, owner in enumerate(_owners(shards))
            for slot, value in optimizer.state.get(owner, {}).items()
        }

    def write(checkpoint: Path) -> None:
        (checkpoint / OPTIMIZER).mkdir()
        for name, content in files.items():
            save_file(content, checkpoint / OPTIMIZER / name)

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
    with ExitStack() as stack:
        runs: dict[str, dict[str, list[tuple[int, Any, str]]]] = defaultdict(lambda: defaultdict(list))
        for path in sorted((checkpoint / OPTIMIZER).glob("rank-*.safetensors")):
            file = stack.enter_context(safe_open(path, "pt"))
            for key in file.keys():  # noqa: SIM118
                slot, offset, name = key.split("/", 2)
                runs[name][slot].append((int(offset), file, key))
        for shard in shards:
            if runs and shard.name not in runs:
                raise UsageError(f"{checkpoint} holds no optimizer state for {shard.name}. Is it of another model?")
            for slot, parts in runs.get(shard.name, {}).items():
                _restore(optimizer, shard, slot, parts, checkpoint)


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
