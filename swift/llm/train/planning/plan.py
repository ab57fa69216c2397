"""Everything that is decided once, before ranks load anything, and then sent to all of them."""

import logging
import math
import re
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.flags import GIVEN_FLAGS, TEMPLATE_VARIABLES
from swift.config.media import MediaLimits
from swift.config.train import TrainArguments
from swift.llm.checkpoint.format import Checkpoint, TrainerState
from swift.llm.data.batching.packing import pack
from swift.llm.data.batching.step_plan import RowOrder, Shuffle
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.cache import prepare_cached
from swift.llm.data.store.inputs import read_system_prompt
from swift.llm.data.store.prepare import Enough, PreparedData
from swift.llm.model.config import default_dtype, has_experts, is_multimodal, quantized_by, usable_attention
from swift.llm.model.loading.preprocessor import NO_LENGTH_LIMIT, Preprocessor
from swift.llm.model.loading.source import ModelSource, check_trainable
from swift.llm.model.loading.stop_tokens import generation_config, own_stop_ids
from swift.llm.train.planning.deepspeed_config import (
    adopt_settings,
    check_schedule,
    read_config,
    resolve_config,
    stage_of,
)
from swift.llm.train.planning.resume import Start, keep_settings, warn_of_changes
from swift.llm.train.schedule import Schedule, learning_rates
from swift.system.text import without_secrets

logger = logging.getLogger(__name__)

_DEFAULT_ROWS_PER_STEP = 16
_OF_THE_HEAD = re.compile("lm_head|embed_out|^output(_layer)?$")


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
    spread: bool = False
    """One process, with the layers shared out among its GPUs."""
    generation_config: dict[str, Any] = field(default_factory=dict)
    """What checkpoints get: the model's own, with the tokens at which training ends an answer."""
    new_stop_token: str | None = None
    """One that the model does not list as its own, and whose weights are not trained."""

    @property
    def resume(self) -> Checkpoint | None:
        return self.start.resume

    def recorded_args(self) -> dict[str, Any]:
        """What `args.json` holds."""
        more: dict[str, Any] = {"train_type": self.args.tuner_type, GIVEN_FLAGS: sorted(self.args.given)}
        more[TEMPLATE_VARIABLES] = self.data.template_variables
        return dict(without_secrets(asdict(self.args)), **more)

    def initial_state(self) -> TrainerState:
        return replace(
            self.resume.state if self.resume else TrainerState(),
            max_steps=self.schedule.steps,
            rows_per_step=self.order.rows_per_step,
            rows_left_out=self.order.left_out,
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
    gpus: int = 1,
) -> tuple[Job, Any]:
    """Reads the data into `scratch`, and settles what the flags left open. Returns the tokenizer or processor too.

    `shared` says that other machines will read `scratch`, and `gpus` is how many a single process has.
    """
    check_trainable(source, source.config())
    preprocessor, resume = Preprocessor.of(source, args.media_limits, args.use_chat_template), start.resume
    config, args = preprocessor.config, keep_settings(args, start)
    if args.deepspeed:
        args = adopt_settings(args, read_config(args.deepspeed), ranks)
    earlier = resume.state if resume else TrainerState()
    first_started = datetime.fromisoformat(earlier.first_started) if earlier.first_started else datetime.now()
    max_length = preprocessor.max_length(args.max_length or args.max_model_len)
    packing_length = (args.packing_length or max_length) if args.packing else None
    if packing_length == NO_LENGTH_LIMIT:
        raise UsageError("--packing needs --max_length or --packing_length, since the model states no limit.")
    rows_per_pass = args.per_device_train_batch_size * ranks
    accumulation = accumulation_steps(args, ranks)
    rows_per_step = _rows_per_step(rows_per_pass * accumulation, earlier.rows_per_step)

    taken = args.max_steps * rows_per_step
    enough = Enough(taken, taken * (packing_length or 0)) if args.streaming and taken > 0 else None
    data = prepare_cached(
        args.settings(DataSettings),
        preprocessor.tokenizer,
        max_length,
        scratch,
        first_started,
        preprocessor.vision,
        shared,
        enough,
    )
    _check_fit_of_flags(args, preprocessor, data, on_gpu)
    order = RowOrder(len(data.train), rows_per_step, args.data_seed, _shuffle(args), earlier.data_restart)
    if packing_length:
        packs = pack(data.train.tokens, packing_length, args.data_seed if args.dataset_shuffle else None)
        order = replace(order, rows=len(packs), packs=packs)
    if args.dataloader_drop_last:
        order = replace(order, left_out=earlier.rows_left_out if earlier.rows_per_step else order.rows % rows_per_pass)
        if order.left_out >= order.rows:
            raise UsageError(
                f"--dataloader_drop_last leaves nothing: {order.rows} rows fill no batch of {rows_per_pass}."
            )

    # Dropout's masks depend on these two, so the same layout keeps them.
    same_layout = resume is not None and earlier.ranks == ranks
    tokens = args.max_tokens_per_micro_batch or (earlier.max_tokens_per_micro_batch if same_layout else None)
    compiles = earlier.compiled if same_layout and args.torch_compile is None else args.torch_compile
    args = args.filled_in(
        model=source.name,
        use_hf=not source.repository.on_modelscope if source.repository else args.use_hf,
        new_special_tokens=source.overrides.new_tokens,
        system=read_system_prompt(args.system),
        torch_dtype=args.torch_dtype or default_dtype(config, on_gpu),
        attn_impl=usable_attention(args.attn_impl, on_gpu),
        learning_rate=args.peak_learning_rate,
        gradient_accumulation_steps=accumulation,
        max_tokens_per_micro_batch=tokens,
        torch_compile=compiles,
        packing_length=packing_length,
    )
    schedule = Schedule.of(args, order.steps_per_epoch, validates=data.validation is not None)
    learning_rates(args, schedule.steps)  # refuses bad options now, not after the weights have loaded
    if args.deepspeed:
        check_schedule(args, read_config(args.deepspeed), schedule.steps)
    deepspeed = _deepspeed(args, config, on_gpu, rows_per_pass * accumulation)
    _check_fit_of_engine(args, config, shards_weights=bool(args.fsdp or (deepspeed and stage_of(deepspeed) == 3)))
    spread = gpus > 1 and not deepspeed and not args.fsdp
    if gpus > 1:
        how = (
            f"The layers are spread over {gpus} GPUs, which take turns"
            if spread
            else f"Only one of {gpus} GPUs is used"
        )
        logger.warning("%s. Add --use_ray for a rank on each, which is faster.", how)
    job = Job(
        args, source, data, ranks, on_gpu, order, schedule, deepspeed, start, first_started, preprocessor.limits, spread
    )
    job = _with_stop_tokens(job, preprocessor)
    if resume:
        warn_of_changes(resume, job.initial_state(), job.recorded_args())
    return job, preprocessor.files


def accumulation_steps(args: TrainArguments, ranks: int) -> int:
    rows_per_pass = args.per_device_train_batch_size * ranks
    return args.gradient_accumulation_steps or math.ceil(_DEFAULT_ROWS_PER_STEP / rows_per_pass)


def _with_stop_tokens(job: Job, preprocessor: Preprocessor) -> Job:
    args, folder, tokenizer = job.args, job.source.folder, preprocessor.tokenizer
    stops = ChatTemplate(tokenizer, vision=preprocessor.vision).stops if args.use_chat_template else None
    settings = generation_config(folder, preprocessor.config, tokenizer, stops.tokens if stops else ())
    names = (*args.modules_to_save, *args.target_modules, args.target_regex or "")
    trains_head = args.tuner_type == "full" or args.new_special_tokens or any(map(_OF_THE_HEAD.search, names))
    token = stops.token if stops and not trains_head else None
    is_known = not token or tokenizer.convert_tokens_to_ids(token) in own_stop_ids(
        folder, preprocessor.config, tokenizer
    )
    return replace(job, generation_config=settings, new_stop_token=None if is_known else token)


def _check_fit_of_engine(args: TrainArguments, config: Any, shards_weights: bool) -> None:
    if args.bits and has_experts(config):
        logger.warning("bitsandbytes quantizes only linear layers, so fused experts keep their full size.")
    if args.bits or quantized_by(config):
        if args.tuner_type == "full" or args.init_changes_the_base:
            raise UsageError(
                "Quantized weights cannot change, as --tuner_type full, PiSSA and OLoRA need. Use plain LoRA."
            )
        if shards_weights:
            raise UsageError(
                "Quantized weights cannot be sharded by ZeRO-3 or FSDP2. Use --deepspeed zero2, or neither."
            )


def _check_fit_of_flags(args: TrainArguments, preprocessor: Preprocessor, data: PreparedData, on_gpu: bool) -> None:
    """Flags whose effect depends on the model, the data or the device."""
    if args.use_dora and args.bits == 8 and not on_gpu:  # There PEFT loses the weights' scales after one pass.
        raise UsageError("--use_dora on 8-bit weights needs a GPU. Use --quant_bits 4.")
    idle = dict.fromkeys(() if on_gpu else args.changed("torch_empty_cache_steps"), "on CPUs")
    idle |= dict.fromkeys(() if has_experts(preprocessor.config) else args.changed("experts_impl"), "without experts")
    if quantized_by(preprocessor.config):
        idle |= dict.fromkeys(args.changed("quant_method", "quant_bits"), "on a model that is quantized already")
    if not is_multimodal(preprocessor.config):
        names = args.changed("freeze_llm", "freeze_vit", "freeze_aligner", "vit_lr", "aligner_lr", "max_pixels")
        names += args.changed("vit_gradient_checkpointing", "model_kwargs")
        idle |= dict.fromkeys(names, "for a model without a vision tower")
    elif not data.train.kinds:
        if args.freeze_llm:
            raise UsageError("--freeze_llm leaves nothing to train, since no row has an image or a video.")
        idle |= dict.fromkeys(args.changed("vit_lr", "aligner_lr", "max_pixels"), "without images")
    elif (
        preprocessor.vision
        and not preprocessor.vision.counts_tokens_by_area
        and (preprocessor.limits.image_tokens or preprocessor.limits.frame_tokens)
    ):
        logger.warning("IMAGE_MAX_TOKEN_NUM and VIDEO_MAX_TOKEN_NUM have no effect: this processor cuts fixed tiles.")
    for name, reason in idle.items():
        logger.warning("--%s has no effect %s.", name, reason)


def _rows_per_step(by_flags: int, recorded: int) -> int:
    if recorded and recorded != by_flags:
        logger.warning(
            "A step keeps the checkpoint's %d rows, though the batch flags would give %d.", recorded, by_flags
        )
    return recorded or by_flags


def _shuffle(args: TrainArguments) -> Shuffle:
    return "each_epoch" if args.train_dataloader_shuffle else "once" if args.dataset_shuffle else "never"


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
