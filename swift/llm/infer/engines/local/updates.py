"""Gives the engine's model the weights of a trainer, and lets it leave its GPU between rollouts."""

from collections.abc import Iterator, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from safetensors.torch import load_file

from swift.llm.infer.engines.backends import EngineModel
from swift.llm.infer.engines.local.loading import WeightFirstLinear, kv_capacity, load, with_adapters
from swift.llm.infer.trained import Adapter
from swift.llm.model.adapters.files import ADAPTER_WEIGHTS, read_adapter, read_weights
from swift.llm.model.structure import base_of
from swift.llm.parallel.device_memory import HostOffload

_FLOAT16_ERROR = 2.0**-25  # float16 holds a bfloat16 weight exactly, unless it is tiny, and then to within this.


class _FrozenLinear(torch.nn.Module):
    """A CPU's float32 layer under a plain LoRA, or under none.

    Decoding is bound by reading the weights. Most were published in 16 bits, and FBGEMM reads such a copy of them while
    it computes in float32.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._lora: Any = layer if isinstance(layer, lora.Linear) else None
        self._base: Any = getattr(layer, "base_layer", layer)
        self.weight, self.bias, self._packed = self._base.weight, self._base.bias, None
        has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
        if has_fbgemm and (self.weight - self.weight.half()).abs().max() <= _FLOAT16_ERROR:
            self._packed = torch.ops.quantized.linear_prepack_fp16(self.weight, self.bias)
        self.refresh()

    def refresh(self) -> None:
        self._factors = None
        if (own := self._lora) is not None:
            self._factors = own.lora_A["default"].weight.T, own.lora_B["default"].weight.T * own.scaling["default"]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, packed = input.reshape(-1, input.shape[-1]), self._packed
        output: torch.Tensor = (
            self._base(rows) if packed is None else torch.ops.quantized.linear_dynamic_fp16(rows, packed)
        )
        if self._factors:
            output.addmm_(torch.mm(rows, self._factors[0]), self._factors[1])
        return output.view(*input.shape[:-1], -1)


def _freeze(module: torch.nn.Module, changing: Set[int]) -> Iterator[_FrozenLinear]:
    """Replaces the layers that have no weight among those whose addresses are `changing`."""
    for name, child in list(module.named_children()):
        layer: Any = child
        is_plain = type(layer) is lora.Linear and not layer.lora_variant and not layer.lora_bias["default"]
        base = layer.base_layer if is_plain else layer
        if type(base) is WeightFirstLinear and changing.isdisjoint(one.data_ptr() for one in base.parameters()):
            setattr(module, name, frozen := _FrozenLinear(layer))
            yield frozen
        elif not isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):  # PEFT's other layers stay its own.
            yield from _freeze(layer, changing)


class UpdatableModel:
    model: Any
    kv_capacity: int
    _config: str | None  # This is the adapter's config, or empty once whole weights have come.
    _places: dict[str, torch.Tensor]

    def __init__(self, weights: EngineModel, share: float) -> None:
        self._weights, self._share, self._offload = weights, share, HostOffload()
        self._load()

    def sleep(self) -> None:
        self._offload.move_out(self.model.parameters())

    def wake(self) -> None:
        self._offload.move_back()
        self.kv_capacity = kv_capacity(base_of(self.model), self._weights, self._share)

    @torch.no_grad()
    def update(self, folder: Path, is_adapter: bool) -> None:
        config = (folder / "adapter_config.json").read_text() if is_adapter else ""
        if self._config not in (None, config):  # A rollout server has been taken over by another job.
            del self.model
            self._load()
        if self._config is None:
            self._places = self._adapt(folder) if is_adapter else dict(self.model.named_parameters())
            self._config = config
            self._frozen = list(_freeze(self.model, {place.data_ptr() for place in self._places.values()}))
        for path in [folder / ADAPTER_WEIGHTS] if is_adapter else sorted(folder.glob("*.safetensors")):
            for name, tensor in load_file(path).items():
                self._places[name].copy_(tensor)
        for layer in self._frozen:
            layer.refresh()

    def _load(self) -> None:
        self._config, self._places = None, {}
        self.model, self.kv_capacity = load(self._weights, self._share)

    def _adapt(self, folder: Path) -> dict[str, torch.Tensor]:
        """Adds the adapter. Returns the place in the model of each tensor in its file."""
        saved = read_adapter(self.model, folder)
        self.model = with_adapters(self.model, replace(self._weights, adapters=(Adapter(None, folder),)))
        self.model.eval().requires_grad_(False)
        keys, own = {id(tensor): key for key, tensor in saved.tensors.items()}, self.model.state_dict()
        return {keys[id(tensor)]: own[name] for name, tensor in read_weights(self.model, saved).items()}
