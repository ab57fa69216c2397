"""Decides whether a job reads its rows while it trains, and plans such a job from the stream's first chunk."""

import logging
from dataclasses import replace
from functools import partial

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.checkpoint.format import Start
from swift.llm.data.settings import StreamSettings
from swift.llm.data.store.prepare import PreparedData
from swift.llm.data.store.request import DataRequest
from swift.llm.data.stream.chunks import ChunkReader
from swift.llm.data.stream.cursor import why_not_at
from swift.llm.data.stream.head import StreamPreparation, prepare_head
from swift.llm.data.stream.position import SourcePosition, StreamPosition
from swift.llm.tasks.base import ReferenceTask
from swift.llm.train.job import StreamPlan
from swift.llm.train.planning.rollouts import is_grpo, steps_per_rollout
from swift.llm.train.planning.steps import evaluation_strategy

logger = logging.getLogger(__name__)


def reads_while_training(args: TrainArguments, start: Start) -> bool:
    """A run that began on rows that were prepared before step 1 goes on with those."""
    if not args.streams:
        return False
    if not start.resume or (state := start.resume.state).stream or state.data_restart >= state.global_step:
        return True
    reason = f"since {start.resume.folder} has no place in a stream (--ignore_data_skip true starts one)"
    if refused := args.changed("interleave_prob", "stopping_strategy"):
        raise UsageError(f"--{refused[0]} needs rows that are read while training, which these are not, {reason}.")
    idle = " --shuffle_buffer_size has no effect." * bool(args.changed("shuffle_buffer_size"))
    logger.warning("All the rows that --max_steps takes are prepared before training, %s.%s", reason, idle)
    return False


def chunk_reader(request: DataRequest, settings: StreamSettings, processes: int) -> ChunkReader:
    task = request.row_format
    companions = partial(task.companions, max_length=request.max_length) if isinstance(task, ReferenceTask) else None
    return ChunkReader(request, settings, StreamPreparation(request), companions, processes)


def plan_stream(
    args: TrainArguments, request: DataRequest, per_step: int, data_ranks: int, start: Start
) -> tuple[StreamPlan, PreparedData, Start]:
    """A resumed job is planned from the same first chunk as the original, however far that had come."""
    per_rollout = steps_per_rollout(args) if is_grpo(args) else None
    settings = args.settings(StreamSettings, rows_per_step=per_step, steps_per_rollout=per_rollout)
    reader = chunk_reader(request, settings, args.dataset_num_proc or 1)
    batch = args.per_device_train_batch_size * data_ranks if args.dataloader_drop_last else 1
    if (resume := start.resume) and resume.state.stream:
        position = StreamPosition.from_json(resume.state.stream)
        batch = position.batch if args.dataloader_drop_last == resume.args.get("dataloader_drop_last") else batch
        state = replace(resume.state, stream=_in_whole_rollouts(replace(position, batch=batch), settings).to_json())
        if change := _why_not_at(reader, position):
            logger.warning("The stream starts again from its first row, since the data has changed: %s.", change)
            state = replace(state, stream=None, data_restart=state.global_step)
        start = replace(start, resume=replace(resume, state=state))
    first_step = start.resume.state.data_restart + 1 if start.resume else 1
    sources = (SourcePosition(),) * len(args.train_specs)
    first = _in_whole_rollouts(StreamPosition(step=first_step, sources=sources, batch=batch), settings)
    data, head, findings = prepare_head(reader, first)
    plan = StreamPlan(
        settings=settings,
        data_settings=request.settings,
        max_length=request.max_length,
        head=head,
        findings=findings,
        max_epochs=args.max_epochs,
        saves_epochs=args.save_strategy == "epoch",
        evaluates_epochs=evaluation_strategy(args) == "epoch",
    )
    return plan, data, start


def _in_whole_rollouts(position: StreamPosition, settings: StreamSettings) -> StreamPosition:
    """A chunk begins with a rollout's first step, and an epoch's last prompts are left out unless they fill one."""
    if not (steps := settings.steps_per_rollout):
        return position
    return replace(position, step=position.step - (position.step - 1) % steps, batch=settings.rows_per_step)


def _why_not_at(reader: ChunkReader, position: StreamPosition) -> str | None:
    sources = reader.preparation.inputs.train
    if len(sources) != len(position.sources):
        return f"--dataset has {len(sources)} entries, not {len(position.sources)}"
    return next(filter(None, map(why_not_at, sources, position.sources)), None)
