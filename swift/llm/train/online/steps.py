"""Makes steps of a rollout's completions, and scores their tokens without gradients."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from swift.llm.data.batching.loader import BatchLoader
from swift.llm.data.batching.micro_batch import MicroBatch, StepBatches
from swift.llm.tasks.advantages import Floats, by_completion, real_terms
from swift.llm.tasks.base import Statistic
from swift.llm.tasks.grpo import Grpo
from swift.llm.train.online.experience import Experience
from swift.llm.train.reference import StepScorer


@torch.no_grad()
def score_tokens(scorer: StepScorer, step: StepBatches, statistic: Statistic) -> dict[int, NDArray[np.float32]]:
    """For each of this rank's rows, returns the log-probability and the statistic of its tokens, as two lines."""
    scorer.objective.eval()
    scores: dict[int, NDArray[np.float32]] = {}
    for batch in step.micro_batches:
        outputs = scorer.engine.forward(batch, returns="outputs", statistic=statistic).float().cpu()
        if rows := batch.rows:
            by_row = outputs.split(rows.trained[:, 0].long().tolist(), dim=1)
            scores |= {row: own.numpy() for row, own in zip(rows.indices, by_row, strict=True)}
    return scores


@dataclass(frozen=True)
class RolloutSteps:
    """GRPO's `StepSource`. What its loss takes from other completions comes from the whole step."""

    task: Grpo
    scorer: StepScorer
    loader: BatchLoader
    experience: Experience

    def batches(self, steps: range) -> Iterator[StepBatches]:
        loader = replace(self.loader, store=self.experience.store)
        for number in steps:
            step = loader.of_rows(number, self.experience.rows_of(number))
            known = self.experience.per_token(step.rows)
            yield self._with_values(step, known | self._from_the_step(step, known))

    def _from_the_step(self, step: StepBatches, known: Mapping[str, Floats]) -> dict[str, Floats]:
        store, is_real = self.experience.store, self.task.loss_types == ("real",)
        lengths, counts = store.trained[step.rows], store.targets[step.rows, 0] > 0
        if is_real:
            ratios = self._gathered(step)[0] - known["old"] if "old" in known else np.zeros(lengths.sum())
            scores = np.where(counts, by_completion(ratios, lengths) / lengths, np.nan)
            advantages = known["advantage"][np.cumsum(lengths) - 1]
            shape = -1, self.experience.group_size
            shares, slopes = real_terms(scores.reshape(shape), advantages.reshape(shape), self.task.real_tau)
            return {"real_share": shares.repeat(lengths), "real_slope": slopes.repeat(lengths)}
        if self.task.top_entropy_quantile < 1 and counts.any():
            entropies = self._gathered(step)[1]
            least = np.quantile(entropies[counts.repeat(lengths)], 1 - self.task.top_entropy_quantile)
            # A group's first tokens have one entropy, and rounding must not part them.
            return {"has_high_entropy": (entropies >= least - 1e-5).astype(np.float32)}
        return {}

    def _gathered(self, step: StepBatches) -> Floats:
        """The log-probabilities and entropies of all the step's tokens, under the present weights."""
        own, lengths = score_tokens(self.scorer, step, "entropy"), self.experience.store.trained
        lines = np.hstack([own.get(row, np.zeros((2, lengths[row]), np.float32)) for row in step.rows.tolist()])
        parallel = self.scorer.parallel
        return parallel.sum_over_rows(torch.from_numpy(lines).to(parallel.device)).cpu().numpy()

    def _with_values(self, step: StepBatches, values: Mapping[str, Floats]) -> StepBatches:
        lengths = self.experience.store.trained[step.rows]
        places = dict(zip(step.rows.tolist(), np.split(np.arange(lengths.sum()), np.cumsum(lengths)[:-1]), strict=True))

        def completed(batch: MicroBatch) -> MicroBatch:
            if (rows := batch.rows) is None:
                return batch
            tokens = np.concatenate([places[row] for row in rows.indices])
            own = {name: torch.from_numpy(line[tokens]).float() for name, line in values.items()}
            return replace(batch, rows=replace(rows, per_token=own))

        return replace(step, micro_batches=list(map(completed, step.micro_batches)))
