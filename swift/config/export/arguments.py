"""What `swift export` writes, and where."""

import re
from dataclasses import dataclass

from swift.config.errors import UsageError
from swift.config.export.quantization import QuantizationFlags
from swift.config.flags import needless, neutral_flag, unsupported
from swift.config.infer import TrainedFlags

_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?)\s*((?P<prefix>[KMG])(?P<binary>I)?)?B?")


@dataclass(frozen=True, kw_only=True)
class ExportArguments(QuantizationFlags, TrainedFlags):
    """The merged folder"""

    output_dir: str | None = neutral_flag(None, "The merged folder. Unset: <adapter>-merged.")
    exist_ok: bool = neutral_flag(False, "Replace the model in a folder that exists.")
    max_shard_size: str = neutral_flag("5GB", "Size of each file of weights, and about the memory that merging takes.")
    safe_serialization: bool = unsupported("weights are written only as safetensors", harmless=True)
    push_to_hub: bool = unsupported("nothing is uploaded", harmless=False)
    to_cached_dataset: bool = unsupported("training caches its prepared rows by itself", harmless=False)
    to_ollama: bool = unsupported("the only export is --merge_lora", harmless=False)
    device_map: str | None = needless("merging runs on the CPU, a shard at a time")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits:
            raise UsageError("--quant_method and --quant_bits are not supported in an export, which only merges.")
        if not self.merge_lora:
            raise UsageError("The only export is --merge_lora true.")
        if not self.shard_bytes:
            raise UsageError(f"--max_shard_size takes a size such as 5GB or 500MB, not {self.max_shard_size!r}.")

    @property
    def shard_bytes(self) -> int:
        if not (size := _SIZE.fullmatch(self.max_shard_size.upper())):
            return 0
        return int(float(size["number"]) * (1024 if size["binary"] else 1000) ** " KMG".index(size["prefix"] or " "))

    def idle_flags(self) -> list[str]:
        return super().idle_flags() + self.without_effect((True, "on merging", "attn_impl experts_impl"))
