"""Chooses the task of `--task_type`, and settles what its flags leave to the model and to the rows."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from swift.config.errors import UsageError
from swift.config.pooling.spec import PoolingSpec, PoolingType
from swift.config.pooling.train import LOSS_TYPES, OLD_LOSS_NAMES
from swift.config.train import TrainArguments
from swift.llm.checkpoint.run_folder import output_folder
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import named_columns, parse_conversation
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.inputs import Inputs
from swift.llm.model.loading.pooling_files import find_spec
from swift.llm.model.loading.source import ModelSource, find_model
from swift.llm.model.settings import SourceSettings
from swift.llm.tasks.pooling.base import PoolingTask
from swift.llm.tasks.pooling.embedding import InfoNce, LabelledPairs
from swift.llm.tasks.pooling.labels import MULTI, LabelSurvey
from swift.llm.tasks.pooling.reranker import Reranker
from swift.llm.tasks.pooling.rows import PooledRow
from swift.llm.tasks.pooling.seq_cls import EXPECTED, SeqCls
from swift.llm.tasks.sft import Sft
from swift.llm.train.planning.resume import locate, resumes_latest

logger = logging.getLogger(__name__)

Arguments = TypeVar("Arguments", bound=TrainArguments)

_STREAMED_ROWS = 10_000  # A stream's classes are those of its first rows.
_FIRST_ROWS = 100


def with_pooling_task(args: Arguments) -> tuple[Arguments, PoolingTask]:
    """Returns the flags with the model's and the rows' values filled in."""
    kind: PoolingType = "seq_cls" if args.task_type == "causal_lm" else args.task_type
    args = args.with_variables().filled_in(task_type=kind)
    _refuse_flags_of_generation(args)
    inputs = Inputs.of(args.settings(DataSettings), Sft())
    args = _with_exported_flags(args, inputs)
    args = args.filled_in(loss_type=_loss_type(args, inputs))
    source = find_model(args.settings(SourceSettings), with_weights=False)
    spec = _spec(args, kind, source).with_system(inputs.read.system)
    if kind == "seq_cls":
        spec = _with_classes(spec, args, inputs)
        args = args.filled_in(num_labels=len(spec.class_names), problem_type=spec.problem_type)
    if args.matryoshka and max(args.matryoshka)[0] > (size := source.config().get_text_config().hidden_size):
        raise UsageError(f"--mrl_dims has the size {max(args.matryoshka)[0]}, and the model's vectors have {size}.")
    args = _with_defaults(args, spec)
    return args, _task(args, replace(spec, max_length=args.max_length))


def _refuse_flags_of_generation(args: TrainArguments) -> None:
    if args.predict_with_generate:
        raise UsageError(f"--predict_with_generate needs a model that generates, not --task_type {args.task_type}.")
    if args.truncation_strategy == "split":
        raise UsageError("--truncation_strategy split would cut a text from its label. Use delete, left or right.")


def _with_exported_flags(args: Arguments, inputs: Inputs) -> Arguments:
    """A flag that is unset takes the value with which the rows were exported."""
    exported = next((export.manifest.made_with for export in inputs.exports), {})
    if exported.get("--template_mode") != args.task_type:
        return args
    names = ["loss_type", "infonce_hard_negatives", "problem_type"]
    names += ["class_names"] if args.num_labels in (None, len(exported.get("--class_names") or ())) else []
    unset = (name for name in names if getattr(args, name) in (None, ()) and f"--{name}" in exported)
    return args.filled_in(**{name: exported[f"--{name}"] for name in unset})


def _loss_type(args: TrainArguments, inputs: Inputs) -> str | None:
    choices = LOSS_TYPES[args.task_type]
    if given := args.loss_type:
        if (name := OLD_LOSS_NAMES.get(given.lower(), given.lower())) not in choices:
            takes = f"takes {', '.join(choices)}" if choices else "takes its loss from --problem_type"
            raise UsageError(f"--loss_type {given} does not fit --task_type {args.task_type}, which {takes}.")
        return name
    if args.task_type != "embedding":
        return next(iter(choices), None)
    labels = set()
    for record in islice(inputs.train[0].records(), _FIRST_ROWS):
        with suppress(BadRowError):
            labels.add(_row(record.decode(), args).score(-math.inf, math.inf))
    return "cosine_similarity" if labels - {None, 1} else "infonce"


def _spec(args: TrainArguments, kind: PoolingType, source: ModelSource) -> PoolingSpec:
    tokens = "generative_reranker_positive_token", "generative_reranker_negative_token"
    answers: Any = tuple(getattr(args, name) for name in tokens) if args.changed(*tokens) else None
    chat = args.use_chat_template if "use_chat_template" in args.given or not args.use_chat_template else None
    spec = find_spec(source, kind, _first_weights(args), chat, answers)
    return replace(spec, pooling=args.pooling) if args.pooling and kind == "embedding" else spec


def _first_weights(args: TrainArguments) -> Path | None:
    """The checkpoint or the adapter whose classes, pooling and prompts the job keeps."""
    if args.resume_from_checkpoint and not resumes_latest(args):
        return locate(args.resume_from_checkpoint)
    if not args.adapters:
        return None
    # A job that has checkpoints of its own no longer needs the adapter that it began from.
    is_lost = resumes_latest(args) and not Path(args.adapters[0]).expanduser().exists()
    return locate(str(output_folder(args.output_dir, args.model)) if is_lost else args.adapters[0])


def _with_classes(spec: PoolingSpec, args: TrainArguments, inputs: Inputs) -> PoolingSpec:
    survey, fault = LabelSurvey(args.problem_type or (MULTI if spec.problem_type == MULTI else None)), None
    streams = args.streaming and args.max_steps > 0
    training = islice(inputs.training_selections(streams), _STREAMED_ROWS if streams else None)
    for selection in chain(training, inputs.validation_selections()):
        try:
            survey.add(_row(selection.record.decode(), args).label(), selection.record.source, selection.held_out)
        except BadRowError as error:  # Preparing the rows reports it.
            fault = fault or f"{selection.record.source}: {error}"
    if not survey.widths.keys() - {0}:
        raise UsageError(fault or f"No row in {', '.join(args.train_specs)} has a label.")
    classes = survey.classes(args.num_labels, args.class_names, spec.class_names)
    if spec.problem_type == "regression" != classes.problem_type and not args.problem_type:
        logger.warning("These labels turn a regression into a classifier. To keep it: --problem_type regression.")
    return replace(spec, class_names=classes.names, problem_type=classes.problem_type)


def _with_defaults(args: Arguments, spec: PoolingSpec) -> Arguments:
    defaults: dict[str, Any] = {"max_length": spec.max_length}
    if spec.is_encoder:  # Their users expect a long text to be cut, as sentence-transformers does.
        defaults["truncation_strategy"] = "right"
    if args.loss_type in ("infonce", "online_contrastive"):  # Compiled, their two passes would differ in dropout.
        defaults["torch_compile"] = False
    settled = {name: value for name, value in defaults.items() if name not in args.given}
    settled |= {} if spec.reads_one_token else {"share_prefixes": False}
    settled |= {"metric_for_best_model": "acc"} if args.metric_for_best_model == "token_acc" else {}
    return args.filled_in(use_chat_template=spec.chat, **settled)


def _task(args: TrainArguments, spec: PoolingSpec) -> PoolingTask:
    embedding = InfoNce if args.loss_type == "infonce" else LabelledPairs
    kind: type[PoolingTask] = Reranker if spec.ranks else embedding if spec.task_type == "embedding" else SeqCls
    return args.settings(kind, spec=spec)


def _row(row: object, args: TrainArguments) -> PooledRow:
    return PooledRow(named_columns(row, args.columns or {}, pooled=True), parse_conversation, EXPECTED)
