"""Every training command, from flags to checkpoint."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any

from swift.config.errors import SwiftError
from swift.config.train import TrainArguments
from swift.llm.checkpoint.run_folder import output_folder, run_folder
from swift.llm.data.store.dropped_rows import LISTING
from swift.llm.data.store.prepare import HELD_OUT
from swift.llm.tasks.base import Task
from swift.llm.train.planning.plan import plan_job
from swift.llm.train.tracking.goodput import Goodput
from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.launch import launch, report_idle
from swift.pipelines.launch_role import LaunchRole, taking_part
from swift.pipelines.push.upload import Uploader
from swift.pipelines.terminal import Terminal
from swift.pipelines.train.attempt import Attempt
from swift.pipelines.train.checks import check_inputs, dry_run, placement_of
from swift.pipelines.train.display import TrainDisplay
from swift.pipelines.train.prediction import predicting
from swift.pipelines.train.preload import preload_for
from swift.pipelines.train.roles import Role, Roles
from swift.pipelines.train.snapshots import Snapshots
from swift.pipelines.train.stream_feed import feeding
from swift.pipelines.train.worker import TrainWorker
from swift.ray import GroupError, RayHelper, Restarts, reported_alone
from swift.system.files import reporting_full_disk


def run_training(args: TrainArguments, task: Task[Any], roles: Sequence[Role] = ()) -> dict[str, Any]:
    """Returns the last line of `logging.jsonl` with `log_history`, or nothing on a node that does not drive the job."""
    if args.dry_run:
        return dry_run(args, task, roles)
    output = output_folder(args.output_dir, args.model)
    with Terminal() as terminal, taking_part(args, output, terminal.divert) as part, reporting_full_disk(output):
        if not part.drives:
            return {}
        uploader = Uploader.checked(args)
        result = _drive(args, task, roles, part, terminal, output)
        if uploader:  # The ranks have ended, so no GPU waits for the upload.
            if not (checkpoint := result["best_model_checkpoint"] or result["last_model_checkpoint"]):
                raise SwiftError("The run saved no checkpoint, so --push_to_hub has nothing to upload.")
            uploader.push(Path(checkpoint), terminal)
        return result


def _drive(
    args: TrainArguments, task: Task[Any], roles: Sequence[Role], part: LaunchRole, terminal: Terminal, output: Path
) -> dict[str, Any]:
    goodput = Goodput(time.monotonic())
    with ExitStack() as held, ExitStack() as stack:  # The folder is held until the ranks have ended.
        names = [role.name for role in roles]
        start_ranks = cache(lambda: stack.enter_context(launch(args, part, names, preload_for(args))))
        origin = check_inputs(args, task, roles, terminal, start_ranks)
        folder = held.enter_context(run_folder(origin.folder or output, add_version=not origin.folder))
        origin.check_unchanged()
        scratch = tempfile.TemporaryDirectory(prefix=".rows-", dir=folder, ignore_cleanup_errors=True)
        rows = Path(held.enter_context(scratch))
        ranks = start_ranks()  # Ray starts in the background while the data is read.
        stack.enter_context(terminal.divert(folder / "logs" / ("driver.log" if ranks.on_ray else "rank-0.log")))

        job, preprocessor = plan_job(origin.args, task, origin.source, origin.start, placement_of(ranks), rows)
        for name in (HELD_OUT, LISTING):
            if (rows / name).exists():
                (rows / name).replace(folder / name)
        record = RunRecord(job, preprocessor.files, folder, origin.identity, origin.resumes_own, goodput)
        stack.enter_context(closing(record))
        display = TrainDisplay(terminal, job)
        display.plan(preprocessor.tokenizer, folder)

        prediction = stack.enter_context(predicting(origin.args, record, rows))
        feed = stack.enter_context(feeding(record, preprocessor, rows, terminal))
        stack.callback(RayHelper.attach)
        RayHelper.attach(folder)
        if not ranks.on_ray:
            stack.enter_context(reported_alone(folder))
        if job.engine.zero_stage and not ranks.on_ray:
            stack.callback(_stop_sharding_at_load)
        limit = args.max_restarts if ranks.on_ray else 0
        others = Roles(roles, Restarts(folder, limit), record, terminal)
        stack.enter_context(others.running())
        restarts = Restarts(folder, limit, args.min_ranks, multiple_of=job.placement.ranks_per_row)
        timeout = None if ranks.on_ray else args.ddp_timeout
        snapshots = Snapshots(record, args.snapshot_steps if limit else 0)
        if not ranks.on_ray:
            report_idle(args, ("snapshot_steps", "warm_restart"), "where nothing is restarted")
        is_restart = False
        while True:
            attempt = Attempt(record, others, snapshots, display, terminal, timeout, prediction, feed, is_restart)
            try:
                return attempt.run(TrainWorker)
            except GroupError as error:
                if any(error.role == role.name for role in roles):  # That role has used up its own restarts.
                    raise
                is_avoidable, is_restart = attempt.is_starting and snapshots.take_blame(error), True
                count = restarts.recover(error, record.log.step + 1, attempt.is_starting, is_avoidable)
                record.rewind(count, snapshots.after_fault(error, count))


def _stop_sharding_at_load() -> None:
    """A failed job's traceback keeps its engine alive, so transformers would shard the caller's next model."""
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config  # This is slow to import.

    unset_hf_deepspeed_config()
