"""The flags of a data set that is exported in its prepared form."""

from dataclasses import dataclass
from typing import Literal

from swift.config.flags import Flags, neutral_flag, tokens_flag, unsupported


@dataclass(frozen=True, kw_only=True)
class CachedDatasetFlags(Flags):
    """Prepared rows"""

    to_cached_dataset: bool = neutral_flag(False, "Write the tokenized rows, for --cached_dataset in training.")
    template_mode: Literal["train", "rlhf", "kto", "rm"] = tokens_flag(
        "train",
        "The rows are for sft and pt, for pairs (DPO, ORPO, CPO, SimPO), for KTO, or for a reward model.",
    )
    packing: bool = unsupported("training packs the exported rows; give this flag there", harmless=False)

    def idle_flags(self) -> list[str]:
        return super().idle_flags() + self.without_effect(
            (not self.to_cached_dataset, "without --to_cached_dataset", "template_mode"),
            (self.to_cached_dataset, "on an exported data set", "streaming load_from_cache_file torch_dtype"),
        )
