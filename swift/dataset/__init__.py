"""What a file of `--external_plugins` imports to rewrite a data set's rows. The names are ms-swift's."""

from swift.dataset.preprocessor import (
    AlpacaPreprocessor,
    AutoPreprocessor,
    MessagesPreprocessor,
    ResponsePreprocessor,
    RowPreprocessor,
)
from swift.dataset.register import DATASET_MAPPING, DatasetMeta, load_dataset, register_dataset

__all__ = [
    "DATASET_MAPPING",
    "AlpacaPreprocessor",
    "AutoPreprocessor",
    "DatasetMeta",
    "MessagesPreprocessor",
    "ResponsePreprocessor",
    "RowPreprocessor",
    "load_dataset",
    "register_dataset",
]
