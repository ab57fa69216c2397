"""Measures the memory that a forward and backward pass takes."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from swift.config.errors import first_line
from swift.llm.data.batching.micro_batch import MicroBatch
from swift.llm.model.kernels.attention import QUERIES_AT_A_TIME
from swift.llm.model.kernels.head import working_bytes
from swift.llm.model.objective import Objective
from swift.llm.model.parameters import full_shape
from swift.llm.model.tiled_mlp import dense_mlps
from swift.llm.train.memory.sizing import Footprint


class ProbeError(Exception):
    """The pass ran to its end, but what it saved could not be counted."""


class _SavedTensors:
    """Sorts what autograd saves into activations, which grow with the tokens, and copies of weights, which do not."""

    def __init__(self, objective: Objective, width: int) -> None:
        self._shapes = {tuple(sorted(full_shape(weight))) for weight in objective.parameters()}
        self._width = width
        self._layer: torch.nn.Module | None = None
        self._copies: dict[int, torch.Tensor] = {}
        self._before_mlp = 0
        self.in_mlps: list[int] = []
        self.activations: dict[tuple[str, int], int] = {}
        self.weight_copies: Counter[torch.nn.Module] = Counter()
        self.failure: str | None = None

    def enter(self, layer: torch.nn.Module, *_: Any) -> None:
        self._layer = layer

    def leave(self, layer: torch.nn.Module, *_: Any) -> None:
        self.weight_copies[layer] += sum(tensor.untyped_storage().nbytes() for tensor in self._copies.values())
        self._layer, self._copies = None, {}

    def enter_mlp(self, *_: Any) -> None:
        self._before_mlp = len(self.activations)

    def leave_mlp(self, *_: Any) -> None:
        self.in_mlps.append(sum([*self.activations.values()][self._before_mlp :]))

    def pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        try:
            if self._count(tensor):
                # Kept for all layers, the copies might not fit. The pass has a weight of zero, so any values will do.
                return partial(_ones, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        except Exception as error:  # Raised here, it would leave the other ranks inside a collective.
            self.failure = first_line(error)
        return lambda: tensor

    def _count(self, tensor: torch.Tensor) -> bool:
        """Returns whether the tensor is a copy of a weight that lives only because a layer has saved it."""
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, torch.nn.Parameter) and not any(map(self._is_weight_shaped, (tensor, base))):
            kind = "rest" if self._layer is None else "pairs" if tensor.shape[-2:] == (self._width,) * 2 else "layers"
            self.activations[kind, tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return False
        # ZeRO-3 frees a gathered weight by replacing its `.data`, so a view of it keeps the whole weight alive.
        is_gathered_view = base is not tensor and hasattr(base, "ds_id") and not getattr(base, "ds_persist", False)
        is_copy = is_gathered_view or not isinstance(base, torch.nn.Parameter)
        if not is_copy or self._layer is None or tensor.dim() < 2 or not tensor.is_floating_point():
            return False
        self._copies[tensor.untyped_storage().data_ptr()] = tensor
        return True

    def _is_weight_shaped(self, tensor: torch.Tensor) -> bool:
        return tuple(sorted(tensor.shape)) in self._shapes


def _ones(shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device).fill_(1)


def key_bytes(objective: Objective, device: torch.device) -> tuple[int, int]:
    """For a key that attention gathers, what each layer keeps of it and its value, and what sdpa's masks take."""
    config = objective.base.config.get_text_config(decoder=True)
    heads = config.num_attention_heads
    sizes = [getattr(config, name, None) or 0 for name in ("head_dim", "global_head_dim", "qk_head_dim", "v_head_dim")]
    size, is_sdpa = max(sizes) or config.hidden_size // heads, objective.path.kernel == "sdpa"
    if not (is_sdpa and device.type == "cuda"):  # There each query head gets its own copy.
        heads = getattr(config, "num_key_value_heads", None) or heads
    masks = len({*(getattr(config, "layer_types", None) or ["full_attention"])}) if is_sdpa else 0
    return 2 * heads * size * objective.dtype.itemsize, masks * QUERIES_AT_A_TIME * objective.dtype.itemsize


def measure(
    objective: Objective, batch: MicroBatch, trial_pass: Callable[[MicroBatch], object], device: torch.device
) -> Footprint:
    """Counts what autograd keeps in a pass whose loss has a weight of zero.

    No weight may have a side as long as the batch's rows.
    """
    tokens, width = batch.input_ids.numel(), max(batch.lengths)
    saved = _SavedTensors(objective, width)
    with ExitStack() as stack, torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda unpack: unpack()):
        for layer in objective.layers:
            stack.enter_context(layer.register_forward_pre_hook(saved.enter))
            stack.enter_context(layer.register_forward_hook(saved.leave))
        for mlp in (mlps := dense_mlps(objective.layers)):
            stack.enter_context(mlp.register_forward_pre_hook(saved.enter_mlp))
            stack.enter_context(mlp.register_forward_hook(saved.leave_mlp))
        trial_pass(batch)
    if saved.failure:
        raise ProbeError(saved.failure)

    def per_token(kind: str) -> float:
        return sum(size for (own, _), size in saved.activations.items() if own == kind) / tokens

    def cast(module: torch.nn.Module) -> int:
        """Autocast keeps its copies of trained weights for the whole pass, with gradient checkpointing or without."""
        trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
        return trained * objective.autocast.itemsize if objective.autocast else 0

    layers, ranks = max(1, len(objective.layers)), objective.row_group.size() if objective.row_group else 1
    embedding: Any = objective.base.get_input_embeddings().weight
    return Footprint(
        layers=len(objective.layers),
        layer=per_token("layers") / layers,
        layer_pairs=per_token("pairs") / layers / width,
        layer_input=full_shape(embedding)[-1] * objective.dtype.itemsize / ranks,
        rest=3 * per_token("rest"),  # Logits that are not chunked have two more copies while the loss is taken.
        fixed=cast(objective) + (working_bytes(objective.head, device) if objective.path.head == "fused" else 0),
        # The largest stands for all, since the dense layers of a mixture of experts are the first to be checkpointed.
        layer_fixed=max([0, *(size - cast(layer) for layer, size in saved.weight_copies.items())]),
        # One layer that cannot be tiled would set the peak.
        mlp=min(saved.in_mlps, default=0) / tokens if len(mlps) >= layers else 0.0,
    )
