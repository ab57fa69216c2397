"""The flags of a data set that is exported in its prepared form."""

from dataclasses import dataclass

from swift.config.flags import Flags, neutral_flag


@dataclass(frozen=True, kw_only=True)
class CachedDatasetFlags(Flags):
    """Prepared rows"""

    to_cached_dataset: bool = neutral_flag(False, "Write the tokenized rows, for --cached_dataset in training.")
