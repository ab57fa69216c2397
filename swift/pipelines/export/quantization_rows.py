"""Chooses the rows that a quantized export is calibrated and validated on, and renders them as training does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from swift.config.data import DataFlags
from swift.config.errors import UsageError
from swift.config.export.arguments import PROMPT_FLAGS, ExportArguments
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.rows import Row
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.cache import prepare_cached
from swift.llm.data.store.examples import RowFormat
from swift.llm.data.store.inputs import Inputs, check_files
from swift.llm.data.store.prepare import HELD_OUT, PreparedData
from swift.llm.data.store.request import DataRequest, StreamLimit
from swift.llm.model.loading.preprocessor import Preprocessor
from swift.llm.tasks.pairs import Pairs
from swift.llm.tasks.sft import Sft
from swift.pipelines.export.trained_model import TrainedModel

logger = logging.getLogger(__name__)

_MOST_SPLIT_OFF, _SHARE_SPLIT_OFF = 64, 0.2
_TRAINING_SOURCES = {"dataset", "cached_dataset"}
_VALIDATION_SOURCES = {"val_dataset", "cached_val_dataset", "split_dataset_ratio"}


@dataclass(frozen=True)
class _PairFormat(Pairs, RowFormat):
    is_scored: bool

    @property
    def template_mode(self) -> str:  # type: ignore[override]
        return "rm" if self.is_scored else "rlhf"

    @property
    def cache_key(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class QuantizationRows:
    calibration: list[Row]
    validation: list[Row]


@dataclass(frozen=True)
class RowSources:
    """The data flags of an export, completed from the checkpoint's training. Making it reads only the first rows."""

    args: ExportArguments
    calibrated: int  # This many rows are wanted for calibration.

    def prepare(self, preprocessor: Preprocessor, scores: bool, folder: Path) -> QuantizationRows:
        args, validation = self.args, list[Row]()
        if args.validation_specs:
            validation = list(self._prepared(self._validation, preprocessor, scores, folder / "validation").train)
        if not self._reads_training_rows:
            return QuantizationRows([], validation)
        limit = StreamLimit(self.calibrated + _MOST_SPLIT_OFF) if args.streaming else None
        data = self._prepared(self._training, preprocessor, scores, folder / "calibration", limit)
        order = np.random.default_rng(args.data_seed).permutation(len(data.train))
        drawn = (data.train[index] for index in order)
        if not (validation := validation or list(data.validation or ())):
            validation = list(islice(drawn, min(_MOST_SPLIT_OFF, max(1, int(_SHARE_SPLIT_OFF * len(order))))))
            if _TRAINING_SOURCES.isdisjoint(args.given):
                logger.warning("The run had no validation rows, so the loss is measured on rows that it trained on.")
        held_out = {*map(_content, validation)}
        calibration = list(islice((row for row in drawn if _content(row) not in held_out), self.calibrated))
        if self.calibrated and not calibration:
            raise UsageError("Every usable row is a validation row, and none is left to calibrate on. Add --dataset.")
        if len(calibration) < self.calibrated:
            logger.warning("--quant_n_samples is %d, and the data has %d such rows.", self.calibrated, len(calibration))
        return QuantizationRows(calibration, validation)

    def check(self) -> None:
        if self.calibrated and not self.args.train_specs:
            raise UsageError(f"--quant_method {self.args.method} needs rows to calibrate on. Give --dataset.")
        if self._reads_training_rows:
            with _naming_the_record(_TRAINING_SOURCES.isdisjoint(self.args.given), "--dataset"):
                check_files(self._training, _format_of(self._training))
        if self.args.validation_specs:
            with _naming_the_record(_VALIDATION_SOURCES.isdisjoint(self.args.given), "--val_dataset"):
                check_files(self._validation, _format_of(self._validation))

    @property
    def _reads_training_rows(self) -> bool:
        return bool(self.args.train_specs and (self.calibrated or not self.args.validation_specs))

    @property
    def _training(self) -> DataSettings:
        ratio = 0.0 if self.args.validation_specs else self.args.split_dataset_ratio
        return self._settings(split_dataset_ratio=ratio)

    @property
    def _validation(self) -> DataSettings:
        """These rows are prepared by themselves, so that the training rows are read only if they are needed."""
        args = self.args
        return self._settings(dataset=args.val_dataset, cached_dataset=args.cached_val_dataset, split_dataset_ratio=0.0)

    def _settings(self, **sources: Any) -> DataSettings:
        return self.args.filled_in(val_dataset=(), cached_val_dataset=(), **sources).settings(DataSettings)

    def _prepared(
        self,
        settings: DataSettings,
        preprocessor: Preprocessor,
        scores: bool,
        folder: Path,
        limit: StreamLimit | None = None,
    ) -> PreparedData:
        folder.mkdir()
        max_length = preprocessor.max_length(self.args.max_length or self.args.max_model_len)
        tokenizer, vision = preprocessor.tokenizer, preprocessor.vision
        row_format = _format_of(settings, scores)
        return prepare_cached(
            DataRequest(settings, row_format, tokenizer, max_length, folder, vision=vision, limit=limit)
        )


def find_rows(model: TrainedModel, calibrated: int) -> RowSources:
    """Recorded rows that are gone stop the export only if it has to calibrate on them."""
    given = RowSources(model.args, calibrated)
    try:
        sources = replace(given, args=_with_recorded_data(model)) if model.args.load_data_args else given
        sources.check()
    except UsageError as error:
        if calibrated or (_TRAINING_SOURCES | _VALIDATION_SOURCES) & model.args.given:
            raise
        logger.warning("%s", error)
        return given
    return sources


def _with_recorded_data(model: TrainedModel) -> ExportArguments:
    args, recorded = model.args, model.recorded
    names = {*DataFlags.affecting("tokens", "validation"), "streaming"} - args.given - {*PROMPT_FLAGS}
    for sources in (_TRAINING_SOURCES, _VALIDATION_SOURCES):
        if sources & args.given:
            names -= sources
    values: dict[str, Any] = {name: recorded[name] for name in names if recorded.get(name) is not None}
    split = model.checkpoint and model.checkpoint.parent / HELD_OUT
    was_split = values.get("split_dataset_ratio") and not (
        values.get("val_dataset") or values.get("cached_val_dataset")
    )
    if was_split and split and split.is_file():
        values["val_dataset"] = (str(split),)
    with _naming_the_record(True, "its own data flags"):
        args = args.filled_in(**values)
    if "loss_scale" in args.given or args.cached_dataset or args.cached_val_dataset:
        return args
    # The loss here has no token weights, so the plug-in that gave them is not needed.
    return args.filled_in(loss_scale=args.loss_scope + "+ignore_empty_think" * args.skips_empty_think)


@contextmanager
def _naming_the_record(is_recorded: bool, remedy: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if not is_recorded:
            raise
        advice = f"Give the export {remedy}, or --load_data_args false."
        raise UsageError(f"{error}\nThat comes from the checkpoint's args.json. {advice}") from None


def _format_of(settings: DataSettings, scores: bool = False) -> RowFormat:
    """Rows are read as preference pairs if the first is one, and otherwise as chats."""
    inputs = Inputs.of(settings, pairs := _PairFormat(scores))
    with suppress(BadRowError, StopIteration):
        inputs.read(next(inputs.train[0].records()).decode())
        return pairs
    return Sft()


def _content(row: Row) -> object:
    return tuple((one.ids.tobytes(), one.attachment and one.attachment.media) for one in row.sequences)
