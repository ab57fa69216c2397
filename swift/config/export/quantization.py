"""The flags of a quantized export."""

from dataclasses import dataclass
from typing import Literal

from swift.config.errors import UsageError
from swift.config.flags import weights_flag
from swift.config.infer import TrainedFlags
from swift.config.model import FOUR_BIT_FLAGS

_CALIBRATION_FLAGS = "quant_n_samples quant_batch_size group_size"


@dataclass(frozen=True, kw_only=True)
class QuantizationFlags(TrainedFlags):
    """Quantization"""

    quant_method: Literal["fp8", "gptq", "gptq_v2", "awq", "bnb"] | None = weights_flag(  # type: ignore[assignment]
        None, "Write a quantized model. All but bnb need the extra `quantize`."
    )
    quant_bits: int | None = weights_flag(
        None, "4 or 8. Unset: 4, or 8 with fp8.", aliases=("quantization_bit",), spellings={"float8": "8"}
    )
    group_size: int = weights_flag(128, "Weights per scale in gptq and awq; -1 is a whole row.", at_least=-1)
    quant_n_samples: int = weights_flag(256, "Rows that gptq and awq calibrate on.", at_least=1)
    quant_batch_size: int = weights_flag(1, "Rows of equal length per calibration pass; -1 is all.", at_least=-1)
    load_data_args: bool = weights_flag(True, "Take the data flags that are not given from the checkpoint's training.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quant_method == "fp8" and self.quant_bits == 4:
            raise UsageError("--quant_method fp8 has 8 bits. For --quant_bits 4, use gptq, awq or bnb.")
        for name in ("group_size", "quant_batch_size"):
            if not getattr(self, name):
                raise UsageError(f"--{name} takes -1 or a number above 0, not 0.")

    @property
    def bits(self) -> int | None:
        return 8 if self.quant_method == "fp8" else super().bits

    @property
    def method(self) -> str | None:
        if self.quant_method == "gptq_v2":
            return "gptq"
        return self.quant_method or ("bnb" if self.quant_bits else None)

    def idle_flags(self) -> list[str]:
        lines = super().idle_flags() + self.without_effect(
            (self.method not in ("gptq", "awq"), "without --quant_method gptq or awq", _CALIBRATION_FLAGS),
            (self.method != "bnb" and self.bits == 4, "without --quant_method bnb", FOUR_BIT_FLAGS),
            (not self.method, "without --quant_method", "load_data_args"),
        )
        if self.quant_method == "gptq_v2":
            lines.append("gptq_v2 is gptq here: both are written in the format of compressed-tensors.")
        return lines
