"""Turns what the user asked for into a `Job`: it reads the data, and settles what the flags left open."""

import logging
import re
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from swift.config.choices import TEMPLATE_VARIABLES
from swift.config.errors import UsageError
from swift.config.flags import GIVEN_FLAGS
from swift.config.rlhf.arguments import RLHFArguments
from swift.config.train import TrainArguments
from swift.llm.checkpoint.format import Start, TrainerState
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.cache import prepare_cached
from swift.llm.data.store.inputs import read_system_prompt
from swift.llm.data.store.request import DataRequest, StreamLimit
from swift.llm.model.config import context_length, default_dtype, usable_attention
from swift.llm.model.loading.preprocessor import NO_LENGTH_LIMIT, Preprocessor
from swift.llm.model.loading.source import ModelSource, check_trainable
from swift.llm.model.settings import LoadSettings, LossSettings, TuningSettings
from swift.llm.parallel.settings import EngineSettings, OptimizerSettings
from swift.llm.tasks.base import CrossEntropy, Task
from swift.llm.train.job import Job, Placement, RolloutPlan
from swift.llm.train.planning import rollouts
from swift.llm.train.planning.compatibility import check_engine, check_flags, check_optimizer
from swift.llm.train.planning.deepspeed_config import adopt_settings, check_schedule, resolve_config
from swift.llm.train.planning.long_rows import check_split, state_to_keep, with_split_rows
from swift.llm.train.planning.reference import find_reference, with_reference
from swift.llm.train.planning.resume import keep_settings, warn_of_changes
from swift.llm.train.planning.rollouts import is_grpo
from swift.llm.train.planning.steps import accumulation_steps, plan_order, plan_schedule, rows_per_step
from swift.llm.train.planning.streaming import plan_stream, reads_while_training
from swift.llm.train.schedule import learning_rates
from swift.llm.train.settings import MemorySettings, RateSettings, SaveSettings, SpeedSettings, TrackerSettings
from swift.system.text import without_secrets

logger = logging.getLogger(__name__)

_HEAD_NAMES = re.compile("lm_head|embed_out|^output(_layer)?$")


def plan_job(
    args: TrainArguments, task: Task[Any], source: ModelSource, start: Start, placement: Placement, scratch: Path
) -> tuple[Job, Preprocessor]:
    """The tokenized rows are written into `scratch`."""
    check_trainable(source, source.config())
    placement = with_split_rows(placement, args.sequence_parallel_size, source)
    events = _check_plugins(args)
    preprocessor = Preprocessor.of(source, args.media_limits, args.use_chat_template)
    earlier = state_to_keep(start.resume, placement) if start.resume else TrainerState()
    first_started = datetime.fromisoformat(earlier.first_started) if earlier.first_started else datetime.now()
    data_ranks = placement.ranks  # Each rank adds its rows to a step, even if it shares them with others.
    args = adopt_settings(keep_settings(args, start), data_ranks)
    max_length = preprocessor.max_length(args.max_length or args.max_model_len)
    data_settings = args.settings(DataSettings)
    args = _with_automatic_values(args, source, preprocessor.config, placement, max_length, earlier)

    per_step = rows_per_step(args, data_ranks, earlier.rows_per_step)
    steps_per_batch = 1
    if is_grpo(args):
        args = rollouts.with_whole_steps(args, data_ranks, start.resume).filled_in(packing_length=None)
        max_length = rollouts.longest_prompt(args, max_length, preprocessor.config)
        steps_per_batch = rollouts.steps_per_rollout(args)
    taken = args.max_steps * per_step
    limit = StreamLimit(taken, taken * (args.packing_length or 0)) if args.streaming and taken > 0 else None
    tokenizer, vision = preprocessor.tokenizer, preprocessor.vision
    request = DataRequest(data_settings, task, tokenizer, max_length, scratch, first_started, vision, limit)
    stream = None
    if reads_while_training(args, start):
        stream, data, start = plan_stream(args, request, per_step, data_ranks, start)
    else:
        data = prepare_cached(request, shared=not placement.on_one_machine)
    check_flags(args, preprocessor, data, placement.on_gpu)
    order = stream.head.order if stream else plan_order(args, data.train, per_step, data_ranks, earlier)
    task.check_data(data.train, order)
    steps_per_epoch = args.max_steps if stream else order.steps_per_epoch * steps_per_batch
    schedule = plan_schedule(args, steps_per_epoch, validates=data.validation is not None)
    learning_rates(args.settings(RateSettings), schedule.steps)  # This refuses bad options before any weights load.
    check_schedule(args, schedule.steps)
    global_batch = args.per_device_train_batch_size * data_ranks * accumulation_steps(args, data_ranks)
    deepspeed = resolve_config(args, preprocessor.config, placement.on_gpu, global_batch)
    engine = args.settings(EngineSettings, deepspeed_config=deepspeed)
    check_engine(args, preprocessor.config, engine.shards_weights)
    if data.dummies:
        check_split(placement, source, with_media=True)

    must_compile = bool(args.torch_compile and "torch_compile" in args.given and engine.is_sharded)
    recorded = without_secrets(asdict(args)) | {"train_type": args.tuner_type, GIVEN_FLAGS: sorted(args.given)}
    stepping = {"steps_shards": engine.is_sharded, "steps_in_turns": engine.zero_stage == 3}
    generation, new_stop_token = _stops(args, source, preprocessor)
    job = Job(
        task=task,
        source=source,
        start=start,
        data=data,
        media_limits=preprocessor.limits,
        placement=_usable_placement(placement, engine),
        order=order,
        schedule=schedule,
        seed=args.seed,
        first_started=first_started,
        loading=args.settings(LoadSettings),
        tuning=args.settings(TuningSettings),
        loss=args.settings(LossSettings),
        engine=engine,
        optimizer=args.settings(OptimizerSettings, optim_was_given="optim" in args.given, flags=recorded, **stepping),
        rates=args.settings(RateSettings),
        speed=args.settings(SpeedSettings, must_compile=must_compile),
        memory=args.settings(MemorySettings),
        saving=args.settings(SaveSettings),
        trackers=args.settings(TrackerSettings),
        recorded_args=recorded | {TEMPLATE_VARIABLES: data.template_variables},
        generation_config=generation,
        new_stop_token=new_stop_token if task.outputs is CrossEntropy else None,
        callbacks=args.callbacks,
        events=events,
        stream=stream,
    )
    if start.resume:
        warn_of_changes(args, start.resume, job)
    if is_grpo(args):
        job = replace(job, rollouts=_rollout_plan(job, args, preprocessor.config))
    return with_reference(job, args, max_length), preprocessor


def _check_plugins(args: TrainArguments) -> frozenset[str]:
    """Returns the events that callbacks wait for."""
    if args.optimizer:
        check_optimizer(args.optimizer)
    if not args.callbacks and not args.external_plugins:
        return frozenset()
    from swift.llm.train.callback_events import checked_events  # It is slow to import.

    return checked_events(args.callbacks)


def _rollout_plan(job: Job, args: RLHFArguments, config: Any) -> RolloutPlan:
    syncs, context = args.sync_ref_model and args.kl_weight, args.max_model_len or context_length(config)
    return RolloutPlan(
        group_size=args.num_generations,
        steps_per_pass=rollouts.steps_per_pass(args),
        passes=args.num_iterations,
        completion_length=args.max_completion_length,
        context=context,
        longest=rollouts.longest_rows(job.data, args.max_completion_length, context),
        reference=find_reference(job, args) if args.kl_weight else None,
        reference_sync=(args.ref_model_sync_steps, args.ref_model_mixup_alpha) if syncs else None,
    )


def _with_automatic_values(
    args: TrainArguments, source: ModelSource, config: Any, placement: Placement, max_length: int, earlier: TrainerState
) -> TrainArguments:
    packing_length = (args.packing_length or max_length) if args.packing else None
    if packing_length == NO_LENGTH_LIMIT:
        raise UsageError("--packing needs --max_length or --packing_length, since the model states no limit.")
    # Dropout's masks depend on these two, so a resume on as many ranks keeps them.
    if earlier.ranks == placement.ranks:
        args = args.filled_in(
            max_tokens_per_micro_batch=args.max_tokens_per_micro_batch or earlier.max_tokens_per_micro_batch,
            torch_compile=earlier.compiled if args.torch_compile is None else args.torch_compile,
        )
    return args.filled_in(
        model=source.name,
        use_hf=not source.repository.on_modelscope if source.repository else args.use_hf,
        new_special_tokens=source.overrides.new_tokens,
        system=read_system_prompt(args.system),
        torch_dtype=args.torch_dtype or default_dtype(config, placement.on_gpu),
        attn_impl=usable_attention(args.attn_impl, placement.on_gpu),
        learning_rate=args.peak_learning_rate,
        gradient_accumulation_steps=accumulation_steps(args, placement.ranks),
        packing_length=packing_length,
    )


def _usable_placement(placement: Placement, engine: EngineSettings) -> Placement:
    if (gpus := placement.gpus_per_rank) == 1:
        return placement
    spread = f"The layers are spread over {gpus} GPUs, which take turns"
    how = f"Only one of {gpus} GPUs is used" if engine.is_sharded else spread
    logger.warning("%s. Add --use_ray for a rank on each, which is faster.", how)
    return replace(placement, gpus_per_rank=1) if engine.is_sharded else placement


def _stops(args: TrainArguments, source: ModelSource, preprocessor: Preprocessor) -> tuple[dict[str, Any], str | None]:
    """Returns the job's `generation_config` and `new_stop_token`."""
    if source.pooling:
        return {}, None
    tokenizer = preprocessor.tokenizer
    stops = ChatTemplate(tokenizer, vision=preprocessor.vision).stops if args.use_chat_template else None
    settings, own_ids = preprocessor.generation_config(source.folder, stops.tokens if stops else ())
    names = (*args.modules_to_save, *args.target_modules, args.target_regex or "")
    trains_head = args.tuner_type == "full" or args.new_special_tokens or any(map(_HEAD_NAMES.search, names))
    token = stops.token if stops and not trains_head else None
    is_known = not token or tokenizer.convert_tokens_to_ids(token) in own_ids
    return settings, None if is_known else token
