"""Advantages and corrections, against values worked out by hand."""

import math

import numpy as np
import pytest

from swift.llm.tasks.advantages import Advantages, correction

REWARDS = np.array([[[1.0], [3.0]], [[0.0], [8.0]]])


def advantages(estimator, scaling, rewards=REWARDS, weights=()):
    return Advantages(advantage_estimator=estimator, reward_scaling=scaling, reward_weights=weights).of(rewards).ravel()


@pytest.mark.parametrize(
    ("estimator", "scaling", "expected"),
    [
        ("grpo", "none", [-1, 1, -4, 4]),
        ("grpo", "group", np.array([-1, 1, -1, 1]) / math.sqrt(2)),
        ("grpo", "batch", np.array([-1, 1, -4, 4]) / math.sqrt(38 / 3)),
        ("rloo", "none", [-2, 2, -8, 8]),
        ("reinforce_plus_plus", "batch", np.array([-1, 1, -4, 4]) / math.sqrt(34 / 3)),
    ],
)
def test_estimators_and_scales(estimator, scaling, expected):
    assert advantages(estimator, scaling) == pytest.approx(expected, abs=1e-4)


def test_a_reward_that_is_left_out_adds_nothing():
    rewards = np.array([[[1.0, math.nan], [3.0, 10.0]]])
    assert advantages("grpo", "none", rewards, weights=(1, 0.1)) == pytest.approx([-1.5, 1.5])


def test_gdpo_weighs_rewards_alike_whatever_their_scale():
    rewards = np.array([[[0.0, 100.0, math.nan], [1.0, 0.0, math.nan]], [[0.0, 0.0, 1.0], [1.0, 100.0, 1.0]]])
    assert advantages("grpo", "gdpo", rewards) == pytest.approx(np.array([0, 0, -1, 1]) * math.sqrt(1.5), abs=1e-6)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [2, 0.25, 2]),
        ("token_mask", [0, 0.25, 0]),
        ("sequence_truncate", [1, 1, 2]),
        ("sequence_mask", [4, 0.25, 0]),
    ],
)
def test_corrections(mode, expected):
    assert correction(np.log([4, 0.25, 3]), np.array([2, 1]), mode, threshold=2) == pytest.approx(expected)
