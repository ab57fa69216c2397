"""Everything that is decided once, before ranks load anything, and then sent to all of them."""

import logging
import math
import os
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.media import MediaLimits
from swift.config.train import Dtype, TrainArguments
from swift.llm.data.cache import prepare_cached
from swift.llm.data.packing import pack
from swift.llm.data.plan import RowOrder, Shuffle
from swift.llm.data.prepare import PreparedData, read_system_prompt
from swift.llm.data.template import ensure_chat_template
from swift.llm.data.vision import Vision
from swift.llm.model.source import ModelSource, check_trainable, context_length, is_multimodal, usable_attention
from swift.llm.train.checkpoint import Checkpoint, TrainerState
from swift.llm.train.engines.deepspeed_config import adopt_settings, read_config, resolve_config, stage_of
from swift.llm.train.resume import Start, keep_settings, warn_of_changes
from swift.llm.train.schedule import Schedule, learning_rates

logger = logging.getLogger(__name__)

_DEFAULT_ROWS_PER_STEP = 16
_NO_LENGTH_LIMIT = 2**31 - 1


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
    start: Start
    first_started: datetime
    media_limits: MediaLimits

    @property
    def resume(self) -> Checkpoint | None:
        return self.start.resume

    def recorded_args(self) -> dict[str, Any]:
        """What `args.json` holds."""
        return asdict(self.args) | {"train_type": self.args.tuner_type}

    def initial_state(self) -> TrainerState:
        return replace(
            self.resume.state if self.resume else TrainerState(),
            max_steps=self.schedule.steps,
            rows_per_step=self.order.rows_per_step,
            ranks=self.ranks,
            data_fingerprint=self.data.train.fingerprint,
            first_started=self.first_started.isoformat(),
        )


def plan_job(
    args: TrainArguments,
    source: ModelSource,
    start: Start,
    *,
    ranks: int,
    on_gpu: bool,
    scratch: Path,
    shared: bool = False,
) -> tuple[Job, Any]:
    """Reads the data into `scratch`, and settles what the flags left open. Returns the tokenizer or processor too.

    `shared` says that other machines will read `scratch`.
    """
    config, resume = source.config(), start.resume
    check_trainable(source, config)
    limits = MediaLimits.read(os.environ, args.max_pixels)
    processor = source.processor() if is_multimodal(config) else None
    tokenizer, vision = (processor.tokenizer, Vision(processor, limits)) if processor else (source.tokenizer(), None)
    ensure_chat_template(tokenizer)
    args = keep_settings(args, start)
    if args.deepspeed:
        args = adopt_settings(args, read_config(args.deepspeed), ranks)
    earlier = resume.state if resume else TrainerState()
    first_started = datetime.fromisoformat(earlier.first_started) if earlier.first_started else datetime.now()
    max_length = _max_length(args, config)
    data = prepare_cached(args, tokenizer, max_length, scratch, first_started, vision, shared)
    _check_fit_of_flags(args, is_multimodal(config), vision, data, on_gpu)

    rows_per_pass = args.per_device_train_batch_size * ranks
    accumulation = args.gradient_accumulation_steps or math.ceil(_DEFAULT_ROWS_PER_STEP / rows_per_pass)
    rows_per_step = _rows_per_step(rows_per_pass * accumulation, earlier.rows_per_step)
    order = RowOrder(len(data.train), rows_per_step, args.data_seed, _shuffle(args), earlier.data_restart)
    packing_length = (args.packing_length or max_length) if args.packing else None
    if packing_length:
        if packing_length == _NO_LENGTH_LIMIT:
            raise UsageError("--packing needs --max_length or --packing_length, since the model states no limit.")
        packs = pack(data.train.tokens, packing_length, args.data_seed if args.dataset_shuffle else None)
        order = replace(order, rows=len(packs), packs=packs)
    # Dropout's masks depend on these two, so the same layout keeps them.
    same_layout = resume is not None and earlier.ranks == ranks
    tokens = args.max_tokens_per_micro_batch or (earlier.max_tokens_per_micro_batch if same_layout else None)
    compiles = earlier.compiled if same_layout and args.torch_compile is None else args.torch_compile
    args = replace(
        args,
        model=source.name,
        system=read_system_prompt(args.system),
        torch_dtype=args.torch_dtype or _default_dtype(config, on_gpu),
        attn_impl=usable_attention(args.attn_impl, on_gpu),
        learning_rate=args.peak_learning_rate,
        gradient_accumulation_steps=accumulation,
        max_tokens_per_micro_batch=tokens,
        torch_compile=compiles,
        packing_length=packing_length,
    )
    schedule = Schedule.of(args, order.steps_per_epoch, validates=data.validation is not None)
    learning_rates(args, schedule.steps)  # refuses bad options now, not after the weights have loaded
    deepspeed = _deepspeed(args, config, on_gpu, rows_per_pass * accumulation)
    job = Job(args, source, data, ranks, on_gpu, order, schedule, deepspeed, start, first_started, limits)
    if resume:
        warn_of_changes(resume, job.initial_state(), job.recorded_args())
    return job, processor or tokenizer


def _check_fit_of_flags(
    args: TrainArguments, multimodal: bool, vision: Vision | None, data: PreparedData, on_gpu: bool
) -> None:
    """Flags whose effect depends on the model, the data or the device."""
    idle = dict.fromkeys(() if on_gpu else args.changed("torch_empty_cache_steps"), "on CPUs")
    if not multimodal:
        names = args.changed("freeze_llm", "freeze_vit", "freeze_aligner", "vit_lr", "aligner_lr", "max_pixels")
        idle |= dict.fromkeys(names, "for a model without a vision tower")
    elif not data.train.kinds:
        if args.freeze_llm:
            raise UsageError("--freeze_llm leaves nothing to train, since no row has an image or a video.")
        idle |= dict.fromkeys(args.changed("vit_lr", "aligner_lr", "max_pixels"), "without images")
    elif vision and not vision.counts_tokens_by_area and (vision.limits.image_tokens or vision.limits.frame_tokens):
        logger.warning("IMAGE_MAX_TOKEN_NUM and VIDEO_MAX_TOKEN_NUM have no effect: this processor cuts fixed tiles.")
    for name, reason in idle.items():
        logger.warning("--%s has no effect %s.", name, reason)


def _max_length(args: TrainArguments, config: Any) -> int:
    limit = context_length(config) or _NO_LENGTH_LIMIT
    if not args.max_length or args.max_length <= limit:
        return args.max_length or limit
    if getattr(config.get_text_config(decoder=True), "rope_parameters", None):
        logger.warning("--max_length %d is beyond the %d tokens that the model was built for.", args.max_length, limit)
        return args.max_length
    logger.warning("The model has only %d positions, which overrides --max_length %d.", limit, args.max_length)
    return limit


def _rows_per_step(by_flags: int, recorded: int) -> int:
    if recorded and recorded != by_flags:
        logger.warning(
            "A step keeps the checkpoint's %d rows, though the batch flags would give %d.", recorded, by_flags
        )
    return recorded or by_flags


def _shuffle(args: TrainArguments) -> Shuffle:
    return "each_epoch" if args.train_dataloader_shuffle else "once" if args.dataset_shuffle else "never"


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
