"""What `swift export` writes, and where."""

import inspect
import re
from dataclasses import dataclass

from swift.config.data import DataFlags, ReadingFlags
from swift.config.errors import UsageError
from swift.config.export.cached_dataset import CachedDatasetFlags
from swift.config.export.hub import PushFlags
from swift.config.export.ollama import OllamaFlags
from swift.config.export.quantization import QuantizationFlags
from swift.config.flags import Flags, needless, neutral_flag, unsupported
from swift.config.pooling.train import PoolingFlags

PROMPT_FLAGS = ("system", "use_chat_template", "agent_template")
"""Every exported model has these written into its files."""

_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?)\s*((?P<prefix>[KMG])(?P<binary>I)?)?B?")
_MEGATRON = "there is no Megatron here"
_WRITING = "output_dir exist_ok max_shard_size torch_dtype chat_template rope_scaling"
_OF_POOLED_ROWS = (
    *("num_labels", "class_names", "problem_type", "infonce_hard_negatives", "infonce_use_batch"),
    *("max_negative_samples", "listwise_reranker_min_group_size"),
)
_TRAINING_ORDER = "dataset_shuffle train_dataloader_shuffle dataloader_drop_last dataloader_num_workers"


@dataclass(frozen=True, kw_only=True)
class ExportArguments(PushFlags, OllamaFlags, CachedDatasetFlags, PoolingFlags, QuantizationFlags, DataFlags):
    """The exported folder"""

    output_dir: str | None = neutral_flag(None, "Unset: the checkpoint's folder, with -merged or the like added.")
    exist_ok: bool = neutral_flag(False, "Replace the export in a folder that exists.")
    max_shard_size: str = neutral_flag("5GB", "Size of each file of weights, and about the memory that merging takes.")
    safe_serialization: bool = unsupported("weights are written only as safetensors", harmless=True)
    to_peft_format: bool | None = needless("adapters are always in PEFT's format")
    device_map: str | None = needless("merging runs on the CPU, and quantization on a GPU where there is one")
    to_mcore: bool = unsupported(_MEGATRON, harmless=False)
    to_hf: bool = unsupported(_MEGATRON, harmless=False)
    mcore_model: str | None = unsupported(_MEGATRON)
    test_convert_precision: bool = unsupported(_MEGATRON, harmless=False)
    mcore_adapter: str | None = unsupported(_MEGATRON, aliases=("mcore_adapters",))

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = {
            "--quant_method": self.quantizes,
            "--to_ollama" if self.to_ollama else "--to_gguf": self.to_ollama or self.to_gguf,
            "--to_cached_dataset": self.to_cached_dataset,
            "--merge_lora": self.merge_lora and self.to_cached_dataset,  # The others merge in any case.
        }
        if len(asked := [name for name, is_asked in kinds.items() if is_asked]) > 1:
            advice = "--gguf_type quantizes for Ollama and llama.cpp" if self.to_ollama or self.to_gguf else ""
            raise UsageError(f"{asked[0]} and {asked[1]} are two exports. {advice or 'Run one command for each'}.")
        if self.to_cached_dataset and self.push_to_hub:
            raise UsageError("--push_to_hub uploads models, and never rows. Upload the folder with `hf upload`.")
        if self.task_type != "causal_lm" and self.template_mode != "train":
            raise UsageError(f"--template_mode {self.template_mode} is for `swift rlhf`, which takes no --task_type.")
        if not (self.writes or self.push_to_hub):
            raise UsageError(
                "Say what to export: --merge_lora, --to_ollama, --to_gguf, --quant_method, --to_cached_dataset "
                "or --push_to_hub."
            )
        if not self.shard_bytes:
            raise UsageError(f"--max_shard_size takes a size such as 5GB or 500MB, not {self.max_shard_size!r}.")

    @property
    def quantizes(self) -> bool:
        return bool(self.quant_method or self.quant_bits)

    @property
    def exports_pooled_rows(self) -> bool:
        """As in training, --num_labels alone asks for a classifier."""
        implied = bool(self.num_labels) and "task_type" not in self.given and self.template_mode == "train"
        return self.to_cached_dataset and (self.task_type != "causal_lm" or implied)

    @property
    def writes(self) -> bool:
        return self.merge_lora or self.quantizes or self.to_ollama or self.to_gguf or self.to_cached_dataset

    @property
    def shard_bytes(self) -> int:
        if not (size := _SIZE.fullmatch(self.max_shard_size.upper())):
            return 0
        return int(float(size["number"]) * (1024 if size["binary"] else 1000) ** " KMG".index(size["prefix"] or " "))

    def idle_flags(self) -> list[str]:
        reads_rows = self.quantizes or self.to_cached_dataset
        rows = [name for name in _flags_of(DataFlags, ReadingFlags) if name not in PROMPT_FLAGS]
        pooling = [
            name for name in _flags_of(PoolingFlags) if not (self.exports_pooled_rows and name in _OF_POOLED_ROWS)
        ]
        return super().idle_flags() + self.without_effect(
            (True, "on this export", " ".join(pooling)),
            (self.to_cached_dataset and not self.exports_pooled_rows, "on an exported data set", "loss_type"),
            (not reads_rows, "in an export that reads no rows", " ".join(rows)),
            (reads_rows, "outside training", _TRAINING_ORDER),
            (not self.quantizes, "in an export that runs no model", "attn_impl experts_impl"),
            (self.to_cached_dataset or self.to_gguf, "on this export", "max_shard_size"),
            (not self.writes, "on a checkpoint that is uploaded as it is", f"{_WRITING} {' '.join(PROMPT_FLAGS)}"),
        )


def _flags_of(*sections: type[Flags]) -> list[str]:
    return [name for section in sections for name in inspect.get_annotations(section) if section.works(name)]
