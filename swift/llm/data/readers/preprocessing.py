"""Passes the records of a registered data set through its plug-in's preprocessor."""

import json
import os
from collections.abc import Iterable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.dataset import DATASET_MAPPING, DatasetMeta, RowPreprocessor
from swift.dataset.preprocessor import renamed
from swift.llm import hub
from swift.llm.data.bad_rows import FAILED_IN_PLUGIN, BadRowError, quote
from swift.llm.data.columns import Renames
from swift.llm.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, Record
from swift.llm.data.settings import ReaderSettings
from swift.system.plugin_lines import defined_at, failure


def resolve(name: str, settings: ReaderSettings) -> tuple[str, RowPreprocessor | None]:
    """Returns where the rows of an entry of `--dataset` are, and the preprocessor that is registered for them."""
    prefix, rest = (name[:4], name[4:]) if name.startswith(hub.PREFIXES) else ("", name)
    stem, _, subsets = (rest, "", "") if os.path.exists(rest) else rest.partition(":")
    for meta in reversed(DATASET_MAPPING.values()):
        if meta.is_at(stem) or (stem in meta.places and os.path.exists(stem)):
            return name, meta.preprocess_func
        if stem in (meta.dataset_name, meta.hf_dataset_id, meta.ms_dataset_id):
            if not subsets and len(meta.subsets) == 1 and meta.subsets[0] != "default":
                subsets = meta.subsets[0]
            return _place(meta, prefix, settings) + (f":{subsets}" if subsets else ""), meta.preprocess_func
    return name, None


def namesake(name: str) -> str | None:
    """A registered data set whose path or id ends alike. ms-swift would take it for the same one."""
    places = (place for meta in DATASET_MAPPING.values() for place in meta.places)
    return next((place for place in places if Path(place).name == Path(name).name), None)


def _place(meta: DatasetMeta, prefix: str, settings: ReaderSettings) -> str:
    if meta.dataset_path:
        return str(meta.dataset_path)
    wants_modelscope = hub.Repository.named(prefix + meta.places[0], "dataset", settings).on_modelscope
    on_modelscope = meta.ms_dataset_id and (wants_modelscope or not meta.hf_dataset_id)
    return f"ms::{meta.ms_dataset_id}" if on_modelscope else f"hf::{meta.hf_dataset_id}"


def fresh_copy(preprocessor: RowPreprocessor) -> RowPreprocessor:
    """Rows are read more than once, and a preprocessor that remembers them must give the same rows each time."""
    try:
        return deepcopy(preprocessor)
    except Exception as error:
        name = type(preprocessor).__name__
        raise UsageError(f"{name} cannot be copied: {failure(error)}. Keep that object outside `self`.") from None


def preprocessed(records: Iterable[Record], preprocessor: RowPreprocessor, renames: Renames) -> Iterator[Record]:
    for record in records:
        try:
            texts = _preprocess(record.decode(), preprocessor, renames)
        except BadRowError as error:
            yield Record(record.source, "", str(error), record.within, error.reason or FAILED_IN_PLUGIN)
            continue
        for number, text in enumerate(texts, start=1):
            which = f"row {number} of {len(texts)} from the preprocessor" if len(texts) > 1 else ""
            fault = TOO_LARGE if len(text) > MAX_ROW_CHARACTERS else None
            yield Record(record.source, text, fault, ", ".join(filter(None, (record.within, which))))


def _preprocess(row: object, preprocessor: RowPreprocessor, renames: Renames) -> list[str]:
    if not isinstance(row, dict):
        raise BadRowError(f"the row is {quote(row)}, and a preprocessor takes an object.")
    try:
        result = preprocessor.preprocess(preprocessor.with_standard_names(renamed(row, renames)))
    except Exception as error:
        raise BadRowError(f"{type(preprocessor).__name__} raised {failure(error)}.") from None
    rows = [] if result is None else result if isinstance(result, list | tuple) else [result]
    try:
        if not all(isinstance(one, dict) for one in rows):
            raise TypeError(f"{quote(result)} is not a dict, a list of dicts or None")
        return [json.dumps(one, ensure_ascii=False, default=_as_json) for one in rows]
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRowError(f"preprocess ({defined_at(preprocessor.preprocess)}) returned no row: {error}.") from None


def _as_json(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # It is one of NumPy's numbers or arrays.
        return value.tolist()
    raise TypeError(f"{quote(value)} cannot be written as JSON")
