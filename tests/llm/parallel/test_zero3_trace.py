"""ZeRO-3's trace is there by step 1, and its index gives the answers of DeepSpeed's own search."""

from unittest.mock import patch

import pytest
from jobs import ZERO3

from swift.llm.parallel.engines.deepspeed import DeepSpeedEngine
from swift.llm.parallel.engines.zero3_trace import Zero3Trace
from swift.llm.train.trainer import Trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("reuse_distance", "flags"),
    [(20_000, {}), pytest.param(10**9, {"tuner_type": "full"}, marks=pytest.mark.full)],
)
def test_step_1_follows_a_trace_and_releases_the_weights_that_deepspeed_would(one_process, reuse_distance, flags):
    ours, step, answers, by_step = Zero3Trace.params_to_release, DeepSpeedEngine.step, [], []

    def compared(self, module, position):
        answers.append((ours(self, module, position), self.search(module, position)))
        return answers[-1][0]

    def counted(self, rate):
        by_step.append(len(answers) - sum(by_step))
        return step(self, rate)

    def after_the_trial_passes(self, *arguments):
        answers.clear()
        return train(self, *arguments)

    train, config = Trainer.train, ZERO3["zero_optimization"] | {"stage3_max_reuse_distance": reuse_distance}
    with (
        patch.object(Zero3Trace, "params_to_release", compared),
        patch.object(DeepSpeedEngine, "step", counted),
        patch.object(Trainer, "train", after_the_trial_passes),
    ):
        one_process.run(deepspeed={"zero_optimization": config}, max_steps=2, gradient_accumulation_steps=1, **flags)

    assert by_step[0] == by_step[1] > 0  # DeepSpeed asks only while it follows a trace.
    assert [own for own, _ in answers] == [theirs for _, theirs in answers]
    assert any(own for own, _ in answers)
