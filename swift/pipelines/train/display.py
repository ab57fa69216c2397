"""What the user sees of a training job: a summary, the progress, and where the results are."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from swift.config.pooling.spec import PoolingSpec
from swift.llm.data.chat.labels import marked_pieces
from swift.llm.data.store.dropped_rows import LISTING
from swift.llm.train.job import Job
from swift.llm.train.metrics import RankChoices, StepMetrics, duration
from swift.pipelines.terminal import Terminal
from swift.system.text import printable

_PIECE_WIDTH = 240
_PIECES = 6
_UNSHOWN = re.compile("loss|token_acc|runtime|json_fields/.*|.*_(dot_product|euclidean|manhattan)")


class TrainDisplay:
    def __init__(self, terminal: Terminal, job: Job) -> None:
        self._terminal, self._job, self.line = terminal, job, terminal.line
        columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(bar_width=20), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=terminal.out, redirect_stdout=False, redirect_stderr=False)
        self._seconds_per_step = 0.0
        self._tokens = self._shared_tokens = 0

    def plan(self, tokenizer: Any, folder: Path, lists_dropped: bool = True) -> None:
        job, data, rows, place = self._job, self._job.data, self._job.data.train, self._job.placement
        bits = f", {job.loading.bits}-bit weights" if job.loading.bits else ""
        self.line("model", f"{job.source.name} ({job.tuning.tuner_type}, {job.loading.torch_dtype}{bits})")
        if job.start.weights:
            self.line("weights", str(job.start.weights))
        if job.resident_reference:
            self.line("reference", f"{job.resident_reference[0].name}, kept in memory, since the rows are streamed")
        engine = "FSDP2" if job.engine.fsdp else "DDP" if place.ranks > 1 else "one process"
        engine = f"ZeRO-{job.engine.zero_stage}" if job.engine.zero_stage else engine
        engine += f", each row split over {place.ranks_per_row}" if place.ranks_per_row > 1 else ""
        self.line("ranks", f"{place.ranks} x {'GPU' if place.on_gpu else 'CPU'}, {engine}")
        facts = [f"{len(rows):,} rows, {rows.tokens.sum():,} tokens"]
        facts[0] += "" if job.rollouts or job.task.pooling else f", {rows.trained.sum():,} trained"
        if job.stream:
            facts[0] = f"streamed, beginning with {facts[0]}"
        if data.validation:
            facts.append(f"{len(data.validation):,} rows for validation")
        if data.dropped:
            facts.append(f"{sum(data.dropped.values()):,} dropped" + (f" (see {LISTING})" if lists_dropped else ""))
        if data.cached:
            facts.append("from the cache")
        self.line("data", "; ".join(facts))
        resumed = f", continuing after step {job.first_step}" if job.resume else ""
        unit, per_step = "packs" if job.order.packs else "rows", job.on_completions().order.rows_per_step
        self.line(
            "steps",
            f"{job.schedule.steps:,}, with {per_step:,} {'completions' if job.rollouts else unit} per step{resumed}",
        )
        if plan := job.rollouts:
            prompts, every = job.order.rows_per_step, "step" if plan.steps == 1 else f"{plan.steps} steps"
            self.line(
                "rollouts", f"{prompts:,} prompt{'s' * (prompts > 1)} x {plan.group_size} completions, every {every}"
            )
        if spec := job.task.pooling:
            self._pooled_sample(spec, tokenizer)
        else:
            self.line("sample", f"{rows.source(0)}, {'as a prompt' if plan else 'with the trained part in [[ ]]'}")
            for role, name in enumerate(job.task.role_names or [""]):
                self.line(name, _sample(marked_pieces(rows[0].side(role), tokenizer)))
        if job.new_stop_token:
            text = (
                f"Answers end in {job.new_stop_token}, which this model does not list as a stop token. LoRA leaves its "
                "weights alone, so a base model may not learn to stop: add --modules_to_save embed_tokens lm_head."
            )
            # A model that came with this template may well have been trained on the token.
            self._terminal.notice(text) if job.source.overrides.chat_template else self.line("warning", text)
        self.line("folder", str(folder))

    def _pooled_sample(self, spec: PoolingSpec, tokenizer: Any) -> None:
        row, names = self._job.data.train[0], spec.class_names
        if spec.task_type == "seq_cls":
            shown = ", ".join(names[:_PIECES]) + ", ..." * (len(names) > _PIECES)
            self.line("outputs", printable(f"{len(names):,} for {spec.problem_type}: {shown}"))
        else:
            how = f", {spec.pooling} pooling" if spec.task_type == "embedding" else ""
            self.line("loss", f"{self._job.recorded_args['loss_type']}{how}")
        self.line("sample", row.source)
        for role in sorted({*row.roles}):
            text = tokenizer.decode(row.side(role).sequences[0].ids)
            self.line((self._job.task.role_names or [""])[role], _sample([(text, 0)]))

    def restart(self, job: Job) -> None:
        where = f"after step {job.first_step}" if job.resume else "from the first step"
        source = ", from a snapshot in host memory" if job.start.snapshot else ""
        self.line("restart", f"{where}, on {job.placement.ranks} rank{'s' * (job.placement.ranks > 1)}{source}")

    def goodput(self, summary: dict[str, Any]) -> None:
        useful, total = duration(summary["useful_seconds"]), duration(summary["total_seconds"])
        kept = f"{useful} of {total} went into steps and validations that were kept"
        self.line("goodput", f"{summary['goodput']:.0%} of the time was useful: {kept}")

    def model(self, info: str, choices: RankChoices) -> None:
        self.line("parameters", info)
        layout = "padded" if choices.padded else "padding-free"
        kernel = "" if choices.kernel == "sdpa" else f", {choices.kernel}"
        checkpointing = f"gradient checkpointing on {choices.checkpointed_layers} of {choices.layers} layers"
        checkpointing += ", offloaded to host memory" if choices.offloads_activations else ""
        checkpointing += f"; MLPs in {choices.mlp_tiles} tiles" if choices.mlp_tiles > 1 else ""
        compiled = "; compiled" if choices.compiled else ""
        tokens = f"micro-batches up to {choices.tokens_per_micro_batch:,} tokens"
        sharing = ", shared prefixes" if choices.shares_prefixes else ""
        self.line("batching", f"{tokens}, {layout}{sharing}{kernel}; {checkpointing}{compiled}")
        if choices.why_not_shared:
            self.line("", f"Prefixes are not shared: {choices.why_not_shared}.")

    def savings(self) -> None:
        if self._shared_tokens:
            share = self._shared_tokens / self._tokens
            self.line("prefixes", f"sharing saved {share:.1%} of {self._tokens:,} tokens")

    @contextmanager
    def progress(self, completed: int) -> Iterator[None]:
        self._task = self._bar.add_task("", total=self._job.schedule.steps, completed=completed)
        if self._terminal.out.is_terminal:
            self._bar.start()
        try:
            yield
        finally:
            if self._bar.live.is_started:
                self._bar.stop()
            self._bar.remove_task(self._task)

    def step(self, metrics: StepMetrics, logged: dict[str, Any] | None) -> None:
        """The bar follows every step. Without a terminal, each logged line is printed."""
        steps = self._job.schedule.steps
        self._tokens += metrics.tokens
        self._shared_tokens += metrics.shared_tokens
        if metrics.skipped:
            self._terminal.notice(f"Step {metrics.step} was skipped on all ranks: its gradients were not finite.")
        self._seconds_per_step += (metrics.seconds - self._seconds_per_step) * (0.2 if self._seconds_per_step else 1)
        left = duration(self._seconds_per_step * (steps - metrics.step))
        status = _reward(metrics.task_metrics.get("reward")) + _status(
            metrics.loss, metrics.tokens / metrics.seconds, left
        )
        self._bar.update(self._task, completed=metrics.step, description=status)
        if logged and not self._terminal.out.is_terminal:
            status = _reward(logged.get("reward")) + _status(
                logged["loss"], logged["tokens_per_second"], logged["remaining_time"]
            )
            share = f"  {logged['mfu']:.0%} MFU" if "mfu" in logged else ""
            self.line("step", f"{metrics.step}/{steps}  {status}  {logged['memory(GiB)']:.1f} GiB{share}")

    def evaluation(self, logged: dict[str, Any]) -> None:
        status = (
            f"{logged['global_step/max_steps']}  {_reward(logged.get('eval_reward'))}loss {_loss(logged['eval_loss'])}"
        )
        for key, label in ("eval_token_acc", "token accuracy"), ("eval_rewards/accuracies", "preference accuracy"):
            if (accuracy := logged.get(key)) is not None:
                status += f"  {label} {accuracy:.1%}"
        self.line("validation", status)
        task = self._job.task
        if "eval_exact_match" in logged or (task.pooling and (task.metrics or task.step_metrics)):
            scores = {name.removeprefix("eval_"): value for name, value in logged.items() if name.startswith("eval_")}
            shown = (name for name, value in scores.items() if value is not None and not _UNSHOWN.fullmatch(name))
            self.line("", "  ".join(f"{name} {scores[name]:.4g}" for name in shown))


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _status(loss: float | None, tokens_per_second: float, left: str) -> str:
    return f"loss {_loss(loss)}  {tokens_per_second:,.0f} tokens/s  {left} left"


def _reward(value: float | None) -> str:
    return "" if value is None else f"reward {value:.3f}  "


def _loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _sample(pieces: Sequence[tuple[str, float]]) -> Text:
    sample = Text()
    for text, trained in pieces[:_PIECES]:
        if len(text) > _PIECE_WIDTH:
            text = f"{text[: _PIECE_WIDTH // 2]} ... {text[-_PIECE_WIDTH // 2 :]}"
        shown = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
        sample.append(f"[[{shown}]]" if trained else shown, style="green" if trained else "dim")
    return sample.append(" ...") if len(pieces) > _PIECES else sample
