"""Everything that is decided once, before ranks load anything, and then sent to all of them."""

import logging
import math
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from swift.config.train import Dtype, TrainArguments
from swift.llm.data.plan import RowOrder, Shuffle
from swift.llm.data.prepare import PreparedData, prepare_data, read_system_prompt
from swift.llm.data.template import ensure_chat_template
from swift.llm.model.source import ModelSource, check_trainable, context_length, usable_attention
from swift.llm.train.checkpoint import Checkpoint, TrainerState
from swift.llm.train.engines.deepspeed_config import adopt_settings, read_config, resolve_config, stage_of
from swift.llm.train.resume import keep_adapter_settings, warn_of_changes
from swift.llm.train.schedule import Schedule, learning_rates

logger = logging.getLogger(__name__)

_DEFAULT_ROWS_PER_STEP = 16
_NO_LENGTH_LIMIT = 2**31 - 1
_SHORT_MICRO_BATCH = 2048


@dataclass(frozen=True)
class Job:
    args: TrainArguments  # with the automatic values filled in
    source: ModelSource
    data: PreparedData
    ranks: int
    on_gpu: bool
    order: RowOrder
    schedule: Schedule
    deepspeed: dict[str, Any] | None
    resume: Checkpoint | None
    first_started: datetime

    def recorded_args(self) -> dict[str, Any]:
        """What `args.json` holds."""
        return asdict(self.args) | {"train_type": self.args.tuner_type}

    def initial_state(self) -> TrainerState:
        return replace(
            self.resume.state if self.resume else TrainerState(),
            max_steps=self.schedule.steps,
            rows_per_step=self.order.rows_per_step,
            max_tokens_per_micro_batch=self.args.max_tokens_per_micro_batch or 0,
            ranks=self.ranks,
            data_fingerprint=self.data.train.fingerprint,
            first_started=self.first_started.isoformat(),
        )


def plan_job(
    args: TrainArguments, source: ModelSource, resume: Checkpoint | None, *, ranks: int, on_gpu: bool, scratch: Path
) -> tuple[Job, Any]:
    """Reads the data into `scratch`, and settles what the flags left open. Returns the tokenizer too."""
    config, tokenizer = source.config(), source.tokenizer()
    check_trainable(source, config)
    ensure_chat_template(tokenizer)
    args = keep_adapter_settings(args, resume)
    if args.deepspeed:
        args = adopt_settings(args, read_config(args.deepspeed), ranks)
    first_started = datetime.fromisoformat(resume.state.first_started) if resume else datetime.now()
    data = prepare_data(args, tokenizer, _max_length(args, config), scratch, first_started)

    rows_per_pass = args.per_device_train_batch_size * ranks
    accumulation = args.gradient_accumulation_steps or math.ceil(_DEFAULT_ROWS_PER_STEP / rows_per_pass)
    order = RowOrder(
        len(data.train), _rows_per_step(rows_per_pass * accumulation, resume), args.data_seed, _shuffle(args)
    )
    tokens = args.max_tokens_per_micro_batch or _tokens_per_micro_batch(args, data, resume, ranks)
    recompute = on_gpu or tokens > _SHORT_MICRO_BATCH
    args = replace(
        args,
        model=source.name,
        system=read_system_prompt(args.system),
        torch_dtype=args.torch_dtype or _default_dtype(config, on_gpu),
        attn_impl=usable_attention(args.attn_impl, on_gpu),
        learning_rate=args.peak_learning_rate,
        gradient_accumulation_steps=accumulation,
        max_tokens_per_micro_batch=tokens,
        gradient_checkpointing=recompute if args.gradient_checkpointing is None else args.gradient_checkpointing,
    )
    schedule = Schedule.of(args, order.steps_per_epoch, validates=data.validation is not None)
    learning_rates(args, schedule.steps)  # refuses bad options now, not after the weights have loaded
    deepspeed = _deepspeed(args, config, on_gpu, rows_per_pass * accumulation)
    job = Job(args, source, data, ranks, on_gpu, order, schedule, deepspeed, resume, first_started)
    if resume:
        warn_of_changes(resume, job.initial_state(), job.recorded_args())
    return job, tokenizer


def _max_length(args: TrainArguments, config: Any) -> int:
    limit = context_length(config) or _NO_LENGTH_LIMIT
    if not args.max_length or args.max_length <= limit:
        return args.max_length or limit
    if getattr(config.get_text_config(decoder=True), "rope_parameters", None):
        logger.warning("--max_length %d is beyond the %d tokens that the model was built for.", args.max_length, limit)
        return args.max_length
    logger.warning("The model has only %d positions, which overrides --max_length %d.", limit, args.max_length)
    return limit


def _rows_per_step(by_flags: int, resume: Checkpoint | None) -> int:
    if resume and resume.state.rows_per_step != by_flags:
        logger.warning(
            "A step keeps the checkpoint's %d rows, though the batch flags would give %d.",
            resume.state.rows_per_step,
            by_flags,
        )
    return resume.state.rows_per_step if resume else by_flags


def _shuffle(args: TrainArguments) -> Shuffle:
    return "each_epoch" if args.train_dataloader_shuffle else "once" if args.dataset_shuffle else "never"


def _tokens_per_micro_batch(args: TrainArguments, data: PreparedData, resume: Checkpoint | None, ranks: int) -> int:
    """As many as a padded batch of the user's size could hold, but enough to keep a device busy."""
    if resume and resume.state.ranks == ranks:
        return resume.state.max_tokens_per_micro_batch
    return max(args.per_device_train_batch_size * int(data.train.tokens.max()), _SHORT_MICRO_BATCH)


def _default_dtype(config: Any, on_gpu: bool) -> Dtype:
    """Most CPUs emulate 16-bit arithmetic, many times slower."""
    own: Any = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    return own if on_gpu and own in ("bfloat16", "float16") else "float32"


def _deepspeed(args: TrainArguments, model_config: Any, on_gpu: bool, rows_per_step: int) -> dict[str, Any] | None:
    if not args.deepspeed:
        return None
    config = resolve_config(
        read_config(args.deepspeed),
        args,
        hidden_size=getattr(model_config.get_text_config(), "hidden_size", 4096),
        on_gpu=on_gpu,
        rows_per_step=rows_per_step,
    )
    if stage_of(config) == 0:
        # DeepSpeed's own stage 0 applies float32 gradients that are not finite, and reports no norm.
        logger.warning("ZeRO stage 0 shards nothing, so it runs as DDP, and DeepSpeed's other settings do not apply.")
        return None
    return config
