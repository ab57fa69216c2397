"""`swift sft`, from flags to checkpoint."""

import os
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

from swift.config.train import TrainArguments
from swift.llm.data.prepare import check_files
from swift.llm.model.source import find_model
from swift.llm.train.engines.deepspeed_config import read_config
from swift.llm.train.job import Job, plan_job
from swift.llm.train.metrics import StepMetrics
from swift.llm.train.replicas import first_difference
from swift.llm.train.resume import find_start
from swift.llm.train.run_folder import run_folder
from swift.llm.train.run_record import RunRecord
from swift.pipelines.launch import launch
from swift.pipelines.sft_display import SftDisplay
from swift.pipelines.sft_worker import Notice, SftWorker
from swift.pipelines.terminal import Terminal
from swift.ray import RayHelper, out_of_step, reported_alone


def sft(args: TrainArguments) -> dict[str, Any]:
    with Terminal() as terminal, ExitStack() as stack:
        # The cheap checks come first, so that a mistake is answered at once.
        for text in args.idle_flags():
            terminal.notice(text)
        check_files(args)
        if args.deepspeed:
            read_config(args.deepspeed)
        start = find_start(args)
        source = find_model(args.model, args.trust_remote_code)
        if start.weights and args.tuner_type != "full":
            from swift.llm.model.tuning import check_adapter  # slow to import

            with terminal.divert(Path(os.devnull)):
                check_adapter(source, start.weights)

        parent = Path(args.output_dir or f"output/{Path(source.name).name}").expanduser().resolve()
        folder = stack.enter_context(run_folder(parent, args.add_version))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".rows-", dir=folder)))
        ranks = stack.enter_context(launch(args))  # Ray starts in the background while the data is read
        stack.enter_context(terminal.divert(folder / "logs" / ("driver.log" if ranks.on_ray else "rank-0.log")))
        job, processor = plan_job(args, source, start, ranks=ranks.count, on_gpu=ranks.on_gpu, scratch=scratch)
        if (split := scratch / "val_dataset.jsonl").exists():
            split.replace(folder / split.name)

        record = stack.enter_context(closing(RunRecord(job, processor, folder)))
        display = SftDisplay(terminal, job)
        display.plan(getattr(processor, "tokenizer", processor), folder)

        def receive(rank: int, message: object) -> None:
            if isinstance(message, StepMetrics):
                display.step(message, record.log.add_step(message))
            elif isinstance(message, Notice):
                terminal.notice(message.text)

        RayHelper.attach(folder, receive)
        stack.callback(RayHelper.attach)
        if not ranks.on_ray:
            stack.enter_context(reported_alone(folder))
        return fine_tune(SftWorker(), job, record, display)


def fine_tune(worker: SftWorker, job: Job, record: RunRecord, display: SftDisplay) -> dict[str, Any]:
    worker.load(job)
    check_replicas(worker, job, "before training")
    record.settle(choices := worker.prepare())
    model_info = worker.log_model_info()
    display.line("parameters", model_info)
    display.choices(choices)
    with display.progress(record.first_step):
        for pause in job.schedule.pauses(after=record.first_step):
            worker.train(pause.step)
            if pause.evaluate:
                display.evaluation(record.add_evaluation(worker.evaluate()))
            if pause.save:
                check_replicas(worker, job, f"after step {pause.step}")
                display.line("checkpoint", str(record.commit(pause.step, worker.save)))
    worker.unload()
    if record.first_step >= job.schedule.steps:
        display.line("done", f"{record.last_checkpoint} is already at the run's last step")
    return record.finish(model_info)


def check_replicas(worker: SftWorker, job: Job, when: str) -> None:
    """Ranks whose models differ would hang, or worse, train on in silence."""
    if job.ranks > 1 and len(set(worker.digest_model())) > 1:
        difference = first_difference(cast(list[list[str]], worker.describe_model()), when)
        assert difference is not None
        out_of_step(difference.summary, difference.suspects, difference.evidence)
