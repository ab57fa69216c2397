"""`swift export --to_cached_dataset`: prepares rows once, for any number of training runs."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.export.arguments import ExportArguments
from swift.config.rlhf.arguments import RLHFArguments
from swift.config.train import TrainArguments
from swift.llm.data.readers.exported import ExportManifest
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.dropped_rows import LISTING
from swift.llm.data.store.exports import made_with
from swift.llm.data.store.inputs import Inputs, check_files
from swift.llm.data.store.prepare import HELD_OUT, PreparedData, prepare_data
from swift.llm.data.store.request import DataRequest
from swift.llm.data.store.row_store import RowStore
from swift.llm.model.loading.preprocessor import Preprocessor
from swift.llm.tasks.base import Task
from swift.llm.tasks.sft import Sft
from swift.pipelines.export.folder import check_target, whole_folder
from swift.pipelines.export.trained_model import TrainedModel
from swift.pipelines.pooling import with_pooling_task
from swift.pipelines.recorded_flags import find_adapters
from swift.pipelines.rlhf import task_of
from swift.pipelines.terminal import Terminal

_RLHF_TYPES: dict[str, Any] = {"rlhf": "dpo", "kto": "kto", "rm": "rm"}


def export_cached_dataset(args: ExportArguments, terminal: Terminal) -> Path:
    if not args.train_specs:
        raise UsageError("--to_cached_dataset needs --dataset: one or more data files.")
    # Training takes no prompt from a checkpoint's args.json, so the rows must not either.
    model = TrainedModel.of(args) if args.adapters else TrainedModel(find_adapters(args)[0], None)
    args, task = _with_task(model.args)
    settings, target = args.settings(DataSettings), model.checked_target("cached_dataset")
    check_files(settings, task)
    sources = Inputs.of(settings, task).sources
    check_target(target, args.exist_ok, [path for source in sources for path in source.paths()])
    source = replace(model.source(with_weights=False), pooling=task.pooling)
    with whole_folder(target, replaces=("train", "val", LISTING)) as draft, terminal.divert(Path(os.devnull)):
        preprocessor = Preprocessor.of(source, args.media_limits, args.use_chat_template)
        tokenizer, max_length = preprocessor.tokenizer, preprocessor.max_length(args.max_length or args.max_model_len)
        request = DataRequest(settings, task, tokenizer, max_length, draft, vision=preprocessor.vision, for_export=True)
        data = prepare_data(request)
        stores = {"train": data.train} | ({"val": data.validation} if data.validation else {})
        for name, store in stores.items():
            _manifest(request, data, store).write(store.path)
            store.path.rename(draft / name)
        (draft / HELD_OUT).unlink(missing_ok=True)  # The stores have their own copies of these.
        shutil.rmtree(draft / "media", ignore_errors=True)
    for (name, store), flag in zip(stores.items(), ("--cached_dataset", "--cached_val_dataset"), strict=False):
        terminal.line(name, f"{len(store):,} rows, {store.tokens.sum():,} tokens: {flag} {target / name}")
    return target


def _with_task(args: ExportArguments) -> tuple[ExportArguments, Task[Any]]:
    """`swift rlhf` has its own default for `--loss_scale`."""
    if args.exports_pooled_rows:
        return _with_pooling_task(args)
    if args.template_mode == "train":
        return args, Sft()
    training = RLHFArguments(model=args.model, dataset=args.train_specs, rlhf_type=_RLHF_TYPES[args.template_mode])
    return args if "loss_scale" in args.given else args.filled_in(loss_scale=training.loss_scale), task_of(training)


def _with_pooling_task(args: ExportArguments) -> tuple[ExportArguments, Task[Any]]:
    """The rows are the ones that `swift sft` would prepare with these flags."""
    names = {*args.given, "model"} & TrainArguments.__dataclass_fields__.keys()
    training, task = with_pooling_task(TrainArguments(**{name: getattr(args, name) for name in names}))
    settled = {name: getattr(training, name) for name in ("use_chat_template", "truncation_strategy", "max_length")}
    return args.filled_in(**settled), task


def _manifest(request: DataRequest, data: PreparedData, store: RowStore) -> ExportManifest:
    return ExportManifest(
        made_with=made_with(request, bool(store.kinds)),
        max_length=request.max_length,
        truncation_strategy=request.settings.truncation_strategy,
        too_long=data.too_long,
        longest=store.longest_sequence,
        has_media=bool(store.kinds),
        template_variables=dict(data.template_variables),
    )
