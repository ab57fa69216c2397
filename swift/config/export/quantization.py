"""The flags of a quantized export."""

from dataclasses import dataclass

from swift.config.flags import Flags


@dataclass(frozen=True, kw_only=True)
class QuantizationFlags(Flags):
    """Quantization"""
