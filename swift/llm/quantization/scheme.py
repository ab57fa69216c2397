"""How weights are stored once they are quantized. Importing this loads neither torch nor transformers."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from swift.config.errors import UsageError

WHOLE_ROW = -1
VLLM_GROUP_SIZES = (128, 64, 32, WHOLE_ROW)


@dataclass(frozen=True, kw_only=True)
class Scheme:
    method: str
    bits: int
    group_size: int

    @property
    def is_calibrated(self) -> bool:
        return self.method in ("gptq", "awq")

    @property
    def has_groups(self) -> bool:
        return self.is_calibrated and self.group_size != WHOLE_ROW

    def __str__(self) -> str:
        return f"{self.method}, {self.bits} bits" + f" in groups of {self.group_size}" * self.has_groups

    def check_installed(self) -> None:
        if self.method != "bnb" and not find_spec("llmcompressor"):
            raise UsageError(f"--quant_method {self.method} needs `pip install 'swift-lockstep[quantize]'`.")

    def check_widths(self, widths: Collection[int]) -> None:
        """`widths` are the numbers of inputs of the layers that will be quantized."""
        if self.has_groups and (cut := sorted(width for width in widths if width % self.group_size)):
            raise UsageError(
                f"--group_size {self.group_size} does not divide this model's layers of width "
                f"{' and '.join(f'{width:,}' for width in cut)}. These sizes do: "
                f"{', '.join(map(str, group_sizes_for(widths)))} ({WHOLE_ROW} is one scale for each row)."
            )

    def config_group(self) -> dict[str, Any]:
        """The scheme in the terms of compressed-tensors. It has no zero points, which transformers 5.27 cannot load."""
        number = {"num_bits": self.bits, "type": "float" if self.method == "fp8" else "int", "symmetric": True}
        scales = {"strategy": "group", "group_size": self.group_size} if self.has_groups else {"strategy": "channel"}
        inputs = number | {"strategy": "token", "dynamic": True} if self.method == "fp8" else None
        return {"targets": ["Linear"], "weights": number | scales, "input_activations": inputs}

    def in_config(self) -> dict[str, Any]:
        """What the split check will find as `quantization_config` in the result's config.json."""
        if self.method == "bnb":
            return {"quant_method": "bitsandbytes"}
        return {"quant_method": "compressed-tensors", "config_groups": {"group_0": self.config_group()}}


def group_sizes_for(widths: Collection[int]) -> list[int]:
    return [size for size in VLLM_GROUP_SIZES if not any(width % size for width in widths)]
