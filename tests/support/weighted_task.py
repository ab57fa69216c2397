"""A whole new task: each row's mean log-likelihood, weighted by its column `reward`."""

from dataclasses import dataclass

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.store.examples import Example
from swift.llm.tasks.base import LogProbabilities, Mean, Sums, Task


@dataclass(frozen=True)
class RewardWeighted(Task[LogProbabilities]):
    name = "reward_weighted"
    outputs = LogProbabilities
    metrics = ("log_likelihood",)

    def encode(self, row, parse):
        if not isinstance(row.get("reward"), int | float):
            raise BadRowError('the row needs a number in "reward".')
        return Example((parse(row),), targets=(row["reward"],))

    def denominator(self, step):
        return step.rows

    def loss(self, outputs, rows):
        likelihoods = (rows.sum(outputs.target_logprobs) / rows.trained)[:, 0]
        return Sums(-(rows.targets[:, 0] * likelihoods).sum(), {"log_likelihood": Mean.of(likelihoods)})
