"""The driver's side of `--predict_with_generate`: it keeps the ranks' answers in `predict.jsonl`, and scores them."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.checkpoint.run_folder import set_aside
from swift.llm.data.chat.conversation import ParseOptions
from swift.llm.infer.messages import Answer
from swift.llm.train.job import Job
from swift.llm.train.metrics import ValidationMetrics
from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.scoring import Scoring, metric_for
from swift.pipelines.train.questions import ValidationQuestions
from swift.pipelines.train.worker import TrainWorker
from swift.system.files import replacing
from swift.system.plugins import run_plugins
from swift.system.text import json_line

logger = logging.getLogger(__name__)

ANSWERS = "predict.jsonl"
_ALWAYS_SCORED = ("nlg", "exact_match")
_OF_THE_LOSS = ("loss", "token_acc")
_FEWEST_NEW_TOKENS = 64


def with_best_score(args: TrainArguments) -> TrainArguments:
    """Checks the metrics' names, and settles which score picks the best checkpoint."""
    if not args.predict_with_generate:
        return args
    if "metric_for_best_model" not in args.given:
        asked = Scoring(args.answer_metrics, args.external_plugins, "--eval_metric", flags=vars(args)).keys
        args = args.filled_in(metric_for_best_model=next(iter(asked), "rouge-l").lower())
    scoring, best = _scoring(args), args.metric_for_best_model
    known = [*_OF_THE_LOSS, *scoring.keys]
    if best not in map(str.lower, known) and not scoring.may_give(best):
        raise UsageError(f"--metric_for_best_model takes one of {', '.join(known)}, or a score of --eval_metric.")
    return args


@dataclass(frozen=True)
class Prediction:
    record: RunRecord
    questions: ValidationQuestions
    scoring: Scoring

    def add_scores(self, metrics: ValidationMetrics, worker: TrainWorker) -> ValidationMetrics | None:
        """Returns None if the job is asked to stop. The answers are written first, so a faulty metric loses none."""
        started = time.perf_counter()
        if (by_row := worker.predict(self.questions)) is None:
            return None
        lines = [by_row[row] for row in sorted(by_row)]
        with (self.record.folder / ANSWERS).open("a", encoding="utf-8") as file:
            file.writelines(json_line(line | {"global_step": metrics.step}) for line in lines)
        if errors := [line["error"] for line in lines if "error" in line]:
            logger.warning("%d validation rows got no answer, and count as wrong. %s", len(errors), errors[0])
        scores = self.scoring.means(lines, _trainer_state(self.record.job, metrics.step))
        seconds = metrics.seconds + time.perf_counter() - started
        scored = replace(metrics, seconds=seconds, task_metrics={**metrics.task_metrics, **scores})
        scored.named(self.record.job.saving.metric_for_best_model)  # It raises if the scores lack this one.
        return scored

    def rewind(self) -> None:
        """Forgets the answers after the step that training goes on from."""
        if not (path := self.record.folder / ANSWERS).exists():
            return None
        if not self.record.job.resume:
            return set_aside(path)
        with replacing(path) as draft, draft.open("wb") as kept, path.open("rb") as earlier:
            whole = (line for line in earlier if line.endswith(b"\n"))
            kept.writelines(line for line in whole if json.loads(line)["global_step"] <= self.record.job.first_step)
        return None


@contextmanager
def predicting(args: TrainArguments, record: RunRecord, scratch: Path) -> Iterator[Prediction | None]:
    job = record.job
    if not args.predict_with_generate:
        yield None
        return
    if job.data.validation is None:
        raise UsageError("--predict_with_generate has no validation row to answer. Raise --split_dataset_ratio.")
    from swift.llm.infer.prompts import PromptSettings  # It is slow to import.

    longest = int(job.data.validation.trained.max())
    prompting = args.settings(
        PromptSettings,
        system=job.recorded_args["system"],
        max_new_tokens=args.max_new_tokens or max(_FEWEST_NEW_TOKENS, 2 * longest),
        separates_reasoning=args.separate_reasoning,
        context_length=args.max_model_len,
        truncation_strategy="left" if args.truncation_strategy == "split" else args.truncation_strategy,
        admits_images=True,
        on_vllm=False,
        serves_clients=False,
    )
    parsing = ParseOptions(args.columns or {}, needs_answer=False)
    questions = ValidationQuestions(scratch / "questions.jsonl", parsing, prompting)
    questions.write(job.data.validation.records())
    with _scoring(args, job, record.folder / "logs") as scoring:
        _try_out(scoring, questions, job)
        yield Prediction(record, questions, scoring)


def _try_out(scoring: Scoring, questions: ValidationQuestions, job: Job) -> None:
    """Scores a few labels as if they were answers, so that a faulty metric shows now and not after hours."""
    first = [question for _, question in islice(questions.share(), 8)]
    if all(question.fault for question in first):
        raise UsageError(f"--predict_with_generate cannot ask {first[0].source}: {first[0].fault}")
    lines = [question.line(Answer([question.kept["labels"] or ""])) for question in first]
    known, best = [*_OF_THE_LOSS, *scoring.means(lines, _trainer_state(job, 0))], job.saving.metric_for_best_model
    if best not in map(str.lower, known):  # It is no error yet, since a metric may leave these rows out.
        logger.warning(
            "The first validation rows get no score %s, and a validation without it ends the job. "
            "Those rows get %s, which --metric_for_best_model takes.",
            *(best, ", ".join(known)),
        )


def _scoring(args: TrainArguments, job: Job | None = None, logs: Path | None = None) -> Scoring:
    run_plugins(args.external_plugins)
    names = [*_ALWAYS_SCORED, *args.answer_metrics, *filter(None, [metric_for(args.metric_for_best_model)])]
    source = job.source if job else None
    return Scoring(names, args.external_plugins, "--eval_metric", flags=vars(args), source=source, logs=logs)


def _trainer_state(job: Job, step: int) -> object:
    return SimpleNamespace(global_step=step, max_steps=job.schedule.steps, epoch=step / job.schedule.steps_per_epoch)
