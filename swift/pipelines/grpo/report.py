"""What the user sees of rollouts: their metrics, some completions, and warnings when they teach nothing."""

import json
import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from swift.llm.checkpoint.rollouts import Rollouts
from swift.llm.data.store.row_store import RowStore
from swift.llm.tasks.advantages import Advantages, Floats, is_flat, sample_std
from swift.pipelines.terminal import Terminal
from swift.system.files import replacing
from swift.system.text import json_line

logger = logging.getLogger(__name__)

COMPLETIONS = "completions.jsonl"
_SHOWN, _WIDTH = 2, 200
_GROUPS_TO_JUDGE = 8
_NEARLY_ALL = 0.95


@dataclass
class RolloutReport:
    names: list[str]
    advantages: Advantages
    prompts: RowStore
    text_of: Callable[[list[int]], str]
    terminal: Terminal
    file: Path | None
    limit: int
    _flat: deque[bool] = field(default_factory=lambda: deque(maxlen=_GROUPS_TO_JUDGE))
    _cut: deque[float] = field(default_factory=lambda: deque(maxlen=_GROUPS_TO_JUDGE))

    def metrics(self, rollouts: Rollouts, group_size: int) -> dict[str, float]:
        totals, lengths = self.advantages.total(rollouts.rewards).reshape(-1, group_size), rollouts.lengths
        metrics = {
            "reward": totals.mean(),
            "reward_std": sample_std(totals, None if self.advantages.reward_scaling == "batch" else 1).mean(),
            "frac_reward_zero_std": is_flat(totals).mean(),
        }
        for name, column in zip(self.names, rollouts.rewards.T, strict=True):
            known = column[~np.isnan(column)]
            metrics[f"rewards/{name}/mean"] = known.mean() if len(known) else math.nan
            metrics[f"rewards/{name}/std"] = sample_std(known)[0] if len(known) else math.nan
        metrics |= {f"completions/{name}_length": getattr(lengths, name)() for name in ("mean", "min", "max")}
        metrics |= {"completions/clipped_ratio": rollouts.is_cut.mean(), "num_turns": 1}
        return {name: float(value) for name, value in metrics.items()}

    def judge(self, rollouts: Rollouts, group_size: int, is_last: bool) -> None:
        """One flat group is common, so this looks at the last few, or at the end of a short run at all of them."""
        self._flat.extend(is_flat(self.advantages.total(rollouts.rewards).reshape(-1, group_size)).tolist())
        self._cut.extend(rollouts.is_cut.reshape(-1, group_size).mean(1).tolist())
        if len(self._flat) < _GROUPS_TO_JUDGE and not is_last:
            return
        if all(self._flat):
            logger.warning(
                "Within every recent group, all rewards are equal, so nothing is being learned. "
                "Use prompts that the model sometimes gets right, partial credit, or a higher --temperature."
            )
        if np.mean(self._cut) >= _NEARLY_ALL:
            logger.warning(
                "Nearly all completions are cut off at %d tokens, so nothing is being learned of how they end. "
                "Raise --max_completion_length.",
                self.limit,
            )

    def show(self, rollouts: Rollouts) -> None:
        totals, completions = self.advantages.total(rollouts.rewards), rollouts.split(rollouts.ids)
        order, count = np.argsort(-totals, kind="stable").tolist(), min(_SHOWN, len(totals) // 2)
        for label, chosen in ("best", order[:count]), ("worst", order[: -count - 1 : -1]):
            for index in chosen:
                text = self.text_of(completions[index].tolist())
                text = f"{text[: _WIDTH // 2]} ... {text[-_WIDTH // 2 :]}" if len(text) > _WIDTH else text
                source = Path(self.prompts.source(rollouts.rows[index])).name
                self.terminal.line(label, f"reward {totals[index]:.3g} on {source}: {text!r}")

    def rewind(self, step: int) -> None:
        """Forgets the rollouts from `step` on, which will be logged again."""
        if self.file and self.file.exists():
            with replacing(self.file) as draft, draft.open("wb") as kept, self.file.open("rb") as lines:
                kept.writelines(line for line in lines if line.endswith(b"\n") and json.loads(line)["step"][0] < step)

    def log(self, step: int, rollouts: Rollouts, advantages: Floats) -> None:
        """As in ms-swift, a line has a rollout, and each of its keys a list with an entry for every completion."""
        if self.file is None:
            return
        rows = rollouts.rows.tolist()
        line = {
            "step": [step] * len(rows),
            "source": list(map(self.prompts.source, rows)),
            "prompt": [json.loads(self.prompts[row].columns)["messages"] for row in rows],
            "completion": [self.text_of(ids.tolist()) for ids in rollouts.split(rollouts.ids)],
            **{name: list(map(_or_none, own)) for name, own in zip(self.names, rollouts.rewards.T, strict=True)},
            "advantages": advantages.tolist(),
        }
        with self.file.open("a", encoding="utf-8") as file:
            file.write(json_line(line))


def _or_none(reward: float) -> float | None:
    return None if math.isnan(reward) else float(reward)
