"""The built-in rewards, on completions whose scores follow from their definitions."""

import pytest

from swift import RLHFArguments
from swift.rewards import GenRMPlugin, orms

ARGS = RLHFArguments(
    model="m", dataset="d", rlhf_type="grpo", reward_funcs="format", max_completion_length=10, soft_cache_length=4
)
CALL = 'Action: search\nAction Input: {"a": 1, "b": 2}'


@pytest.mark.parametrize(
    ("name", "completion", "solution", "expected"),
    [
        ("accuracy", "<think>3</think><answer> 12 </answer>", "12", 1),
        ("accuracy", "<answer>12</answer>", 12, 1),
        ("accuracy", r"So it is $\boxed{\frac{1}{2}}$.", "0.5", 1),
        ("accuracy", r"\boxed{7}", "<answer>7</answer>", 1),
        ("accuracy", "<answer>13</answer>", "12", 0),
        ("accuracy", "Perhaps 11, or 12", "12", 0),
        ("accuracy", "<answer>x</answer>", "no number", 0),
        ("math", "1 + 1\n# Answer\n2", r"$\boxed{2}$", 1),
        ("format", "<think>a\nb</think>\n<answer>c</answer>", "", 1),
        ("format", "<think>a</think><answer>c</answer>\n", "", 0),
        ("format", "<answer>c</answer>", "", 0),
        ("format", "<think>a</think>so<answer>c</answer>", "", 0),
        ("react_format", f"<think>a</think> {CALL}", "", 1),
        ("react_format", "<think>a</think> Action: search", "", 0),
        ("toolbench", 'Hm.\nAction: search\nAction Input: {"b": 2, "a": 1}\nObservation:', CALL, 1),
        ("toolbench", CALL.replace("search", "look"), CALL, 0),
        ("toolbench", "Action: search\nAction Input: {", CALL, 0),
        ("repetition", "a b c A b c a", "", -0.4),
        ("repetition", "a b", "", 0),
    ],
)
def test_rewards_of_text(name, completion, solution, expected):
    assert orms[name](args=ARGS)([completion], solution=[solution]) == [pytest.approx(expected)]


def test_rewards_of_length():
    texts, ids = ["<answer>1</answer>"] * 4, [[], [0] * 5, [0] * 8, [0] * 10]
    assert orms["soft_overlong"](args=ARGS)(texts, response_token_ids=ids) == [0, 0, -0.5, -1]
    scores = orms["cosine"](args=ARGS)(
        texts, solution=["1", "1", "2", "2"], response_token_ids=[[], ids[1], [], ids[3]]
    )
    assert scores == pytest.approx([1, 0.75, -0.5, 0])


def test_a_judges_last_score_counts():
    assert [GenRMPlugin.extract_reward(text) for text in ("Reward: 0.2? No. Reward: 0.75", "Good.")] == [0.75, None]


def test_the_names_of_ms_swift_3_lead_to_the_same_registries():
    from swift.plugin.orm import MathAccuracy
    from swift.plugin.rm_plugin import rm_plugins

    from swift.plugin import orms as old

    assert old is orms
    assert (orms["accuracy"], rm_plugins["genrm"]) == (MathAccuracy, GenRMPlugin)
