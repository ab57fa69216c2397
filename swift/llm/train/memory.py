"""What a device has free, and what a pass takes of it."""

import os
import resource
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from swift.llm.data.batches import MicroBatch
from swift.llm.model.counts import full_shape
from swift.llm.model.head import working_bytes
from swift.llm.model.objective import Objective
from swift.llm.train.sizing import Footprint

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int:
    """For this rank alone."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # A container's limit, which reads "max" where there is none.
        held = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(held))
    free //= int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return free if limit == resource.RLIM_INFINITY else min(free, limit - psutil.Process().memory_info().vms)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def measure(
    objective: Objective, batch: MicroBatch, rehearse: Callable[[MicroBatch], object], device: torch.device
) -> Footprint:
    """Counts what autograd keeps in one pass. No weight may have a side as long as the batch's rows."""
    tokens, width = batch.input_ids.numel(), max(batch.lengths)
    weights = {tuple(sorted(full_shape(weight))) for weight in objective.parameters()}
    kept: dict[tuple[str, int], int] = {}
    inside = [False]

    def count(tensor: torch.Tensor) -> torch.Tensor:
        if tuple(sorted(tensor.shape)) not in weights:
            kind = "rest" if not inside[0] else "pairs" if tensor.shape[-2:] == (width, width) else "layers"
            kept[kind, tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def mark(state: bool) -> Callable[..., None]:
        return lambda *_: inside.__setitem__(0, state)

    with ExitStack() as stack, torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        for layer in objective.layers:
            stack.enter_context(layer.register_forward_pre_hook(mark(True)))
            stack.enter_context(layer.register_forward_hook(mark(False)))
        rehearse(batch)

    def per_token(kind: str) -> float:
        return sum(size for (own, _), size in kept.items() if own == kind) / tokens

    layers = max(1, len(objective.layers))
    embedding: Any = objective.base.get_input_embeddings().weight
    trained = (weight.numel() for weight in objective.parameters() if weight.requires_grad)
    cast = sum(trained) * objective.autocast.itemsize if objective.autocast else 0
    return Footprint(
        layers=len(objective.layers),
        layer=per_token("layers") / layers,
        layer_pairs=per_token("pairs") / layers / width,
        layer_input=full_shape(embedding)[-1] * objective.dtype.itemsize,
        rest=3 * per_token("rest"),  # Logits that are not chunked have two more copies while the loss is taken.
        fixed=cast + (working_bytes(objective.head, device) if objective.path.head == "fused" else 0),
    )
