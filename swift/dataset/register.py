"""The data sets that plug-ins have registered."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from swift.dataset.preprocessor import AutoPreprocessor, RowPreprocessor


@dataclass
class DatasetMeta:
    ms_dataset_id: str | None = None
    hf_dataset_id: str | None = None
    dataset_path: str | None = None
    dataset_name: str | None = None
    subsets: Sequence[str] = ()
    """The only one, if there is one, is read where `--dataset` names none."""
    split: Sequence[str] = ("train",)
    preprocess_func: RowPreprocessor = field(default_factory=AutoPreprocessor)
    tags: Sequence[str] = ()
    help: str | None = None
    huge_dataset: bool = False

    @property
    def places(self) -> list[str]:
        return [str(place) for place in (self.dataset_path, self.hf_dataset_id, self.ms_dataset_id) if place]

    def is_at(self, path: str) -> bool:
        return bool(self.dataset_path) and _real(str(self.dataset_path)) == _real(path)


DATASET_MAPPING: dict[str, DatasetMeta] = {}


def register_dataset(dataset_meta: DatasetMeta, *, exist_ok: bool = False) -> None:
    """A later registration replaces an earlier one, so that a notebook's cell can run again."""
    preprocessor = dataset_meta.preprocess_func
    if not dataset_meta.places:
        raise ValueError("DatasetMeta needs a dataset_path, an hf_dataset_id or an ms_dataset_id")
    if list(dataset_meta.split) != ["train"]:
        raise ValueError("only a data set's training split is read. For another, give its file as dataset_path")
    if not isinstance(preprocessor, RowPreprocessor):
        raise TypeError("preprocess_func must be an instance of a RowPreprocessor, which overrides preprocess(row)")
    for name in ("__call__", "prepare_dataset", "batched_preprocess"):
        if hasattr(preprocessor, name):
            raise TypeError(f"rows are read one at a time, so {name} would never run. Override preprocess(row)")
    DATASET_MAPPING[dataset_meta.dataset_name or dataset_meta.places[0]] = dataset_meta


def load_dataset(*_: object, **__: object) -> NoReturn:
    """ms-swift's plug-ins import this to try themselves out, and must still load."""
    raise NotImplementedError("To see a data set's rows, run `swift preview` with --dataset and --external_plugins.")


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))
