"""Group relative policy optimization (arXiv 2402.03300), and the losses that have been built on it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from swift.llm.data import columns
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import Message
from swift.llm.data.media_references import MARKS
from swift.llm.data.rows import Row, StepTotals
from swift.llm.data.store.dropped_rows import TOO_LONG
from swift.llm.data.store.examples import Example, Parse
from swift.llm.data.values import Json, is_missing
from swift.llm.tasks.base import LogProbabilities, Mean, Statistic, Sums, Task

if TYPE_CHECKING:
    from torch import Tensor

    from swift.llm.data.batching.micro_batch import BatchRows

_ANSWER_COLUMNS = frozenset(columns.RESPONSE) - {"text", "content"}
_NEED_A_SOLUTION = ("accuracy", "cosine", "toolbench", "math")
_TAGS = str.maketrans({mark: f"<{kind}>" for kind, mark in MARKS.items()})
# A step is one batch here, so ms-swift's extremes over micro-batches are equal to its means.
_CLIP_METRICS = tuple(f"clip_ratio/{name}" for name in ("low_mean", "low_min", "high_mean", "high_max", "region_mean"))
_MOST_KL = 10.0


@dataclass(frozen=True, kw_only=True)
class Grpo(Task[LogProbabilities]):
    """Its data are prompts, and what it trains on are their completions.

    A completion's targets are whether it counts in the loss, and how many of its tokens do. Each token has an
    `advantage`, and where they apply an `old` and a `reference` log-probability, a `correction`, `has_high_entropy`,
    and what `real_terms` gives.
    """

    name = "grpo"
    outputs = LogProbabilities
    is_prompt = True
    step_metrics = ("reward", "reward_std", "completions/mean_length", "completions/clipped_ratio")

    loss_types: tuple[str]
    kl_weight: float
    has_kl_in_reward: bool
    temperature: float
    max_completion_length: int
    epsilon: float
    epsilon_high: float | None
    delta: float | None
    tau_pos: float
    tau_neg: float
    fipo_decay_rate: float
    fipo_clip_range: float
    fipo_clip_high_only: bool
    fipo_safety_threshold: float | None
    real_tau: float
    top_entropy_quantile: float
    importance_sampling_level: str
    log_entropy: bool
    enable_thinking: bool | None
    reward_funcs: tuple[str, ...]

    @property
    def cache_key(self) -> str:
        return repr((self.name, self.enable_thinking, self.reward_funcs))

    def encode(self, row: Json, parse: Parse) -> Example:
        """An answer at the end of the chat is left out. All columns are kept for the rewards."""
        conversation = parse({name: value for name, value in row.items() if name not in _ANSWER_COLUMNS})
        asked = conversation.messages[:-1] if conversation.messages[-1].role == "assistant" else conversation.messages
        if all(message.role == "system" for message in asked):
            raise BadRowError("the row has no question.")
        if is_missing(row.get("solution")) and (name := next(filter(_NEED_A_SOLUTION.count, self.reward_funcs), None)):
            raise BadRowError(
                f'the reward {name} needs a "solution". To rename a column: --columns \'{{"yours": "solution"}}\'.'
            )
        thinking = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        prompt = replace(conversation, messages=asked, template_options={**thinking, **conversation.template_options})
        return Example((prompt,), columns={**row, "messages": list(map(_as_json, asked))})

    def check(self, row: Row) -> str | None:
        """Engines expand a prompt with media from its text, so such a prompt cannot be truncated."""
        attached = row.sequences[0].attachment
        return TOO_LONG if attached and any(attached.cut) else None

    @property
    def statistic(self) -> Statistic:
        return "entropy" if self.log_entropy else "mean_logit"

    @property
    def has_kl_in_loss(self) -> bool:
        return self.kl_weight > 0 and not self.has_kl_in_reward

    @property
    def metrics(self) -> tuple[str, ...]:
        clipping = {"cispo": ("cispo_clip_ratio",), "sapo": (), "real": ()}.get(self.loss_types[0], _CLIP_METRICS)
        return *clipping, *["kl"] * self.has_kl_in_loss, *["entropy/mean"] * self.log_entropy

    def denominator(self, step: StepTotals) -> float:
        match self.loss_types[0]:
            case "bnpo" | "real":
                return max(1.0, step.target_sums[1])
            case "dapo" | "cispo" | "fipo":
                return step.trained_tokens
            case "dr_grpo":
                return step.rows * self.max_completion_length
        return step.rows

    def loss(self, outputs: LogProbabilities, rows: BatchRows) -> Sums:
        logps, known = outputs.target_logprobs, rows.per_token
        counts, lengths = rows.targets[rows.owners, 0], rows.trained[rows.owners, 0]
        log_ratios = logps - known.get("old", logps.detach())
        if self.loss_types[0] == "real":
            # It is a mean over completions, while the KL term beside it, and so the denominator, is one over tokens.
            shares = known["real_share"] + known["real_slope"] * (logps - logps.detach())
            losses, measures = shares / lengths * self.denominator(rows.step) / rows.step.rows, dict[str, Any]()
        else:
            ratios = self._ratios(log_ratios, logps, rows)
            losses, measures = self._policy_losses(ratios, logps, known["advantage"])
            if self.loss_types[0] == "fipo":
                losses = losses * self._influence(log_ratios.detach(), ratios.detach(), rows)
            losses = losses * known.get("has_high_entropy", 1.0)
        if self.has_kl_in_loss:
            gaps = (known["reference"] - logps).clamp(-2 * _MOST_KL, 2 * _MOST_KL)
            measures["kl"] = (gaps.expm1() - gaps).clamp(max=_MOST_KL)
            losses = losses + self.kl_weight * measures["kl"]
        if self.log_entropy:
            measures["entropy/mean"] = outputs.statistics
        weights = counts / lengths if self.loss_types[0] in ("grpo", "sapo") else counts
        metrics = {name: Mean((values * counts).sum(), counts.sum()) for name, values in measures.items()}
        return Sums((losses * known.get("correction", 1.0) * weights).sum(), metrics)

    def _ratios(self, log_ratios: Tensor, logps: Tensor, rows: BatchRows) -> Tensor:
        if self.importance_sampling_level == "token":
            return log_ratios.exp()
        means = (rows.sum(log_ratios) / rows.trained)[rows.owners, 0]
        return (
            means if self.importance_sampling_level == "sequence" else means.detach() + logps - logps.detach()
        ).exp()

    def _influence(self, log_ratios: Tensor, ratios: Tensor, rows: BatchRows) -> Tensor:
        """FIPO weighs a token by the decaying sum of the log-ratios from it to the end of its completion."""
        future, reach = log_ratios * (ratios <= (self.delta or math.inf)), 1
        while reach < min(len(future), self.max_completion_length):  # Each turn doubles the tokens in every sum.
            is_own = rows.owners[reach:] == rows.owners[:-reach]
            future[:-reach] += 0.5 ** (reach / self.fipo_decay_rate) * future[reach:] * is_own
            reach *= 2
        weights = future.exp()
        if limit := self.fipo_clip_range:
            weights = weights.clamp(1 if self.fipo_clip_high_only else 1 - limit, 1 + limit)
        is_unsafe = (rows.per_token["advantage"] < 0) & (ratios > (self.fipo_safety_threshold or math.inf))
        return weights.clamp(0.8, 1.0).where(is_unsafe, weights)

    def _policy_losses(self, ratios: Tensor, logps: Tensor, advantages: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns each token's loss, and by the name of a metric, whether the token was clipped."""
        low, high = 1 - self.epsilon, self.epsilon if self.epsilon_high is None else self.epsilon_high
        if self.loss_types[0] == "cispo":  # Its bound is on the ratio itself, and not on its distance from 1.
            is_clipped = (ratios > high) & (advantages > 0)
            return -ratios.clamp(max=high).detach() * advantages * logps, {"cispo_clip_ratio": is_clipped}
        if self.loss_types[0] == "sapo":
            tau = (advantages > 0) * (self.tau_pos - self.tau_neg) + self.tau_neg
            return -(tau * (ratios - 1)).sigmoid() * 4 / tau * advantages, {}
        bounded = ratios if self.delta is None else ratios.clamp(max=self.delta)
        losses = -(bounded * advantages).minimum(ratios.clamp(low, 1 + high) * advantages)
        below, above = (bounded < low) & (advantages < 0), (bounded > 1 + high) & (advantages > 0)
        return losses, dict(zip(_CLIP_METRICS, (below, below, above, above, below | above), strict=True))


def _as_json(message: Message) -> Json:
    calls = {"tool_calls": list(message.tool_calls)} if message.tool_calls else {}
    return {"role": message.role, "content": message.content.translate(_TAGS), **calls, **message.extras}
