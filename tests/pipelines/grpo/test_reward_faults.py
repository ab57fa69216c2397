"""Rewards run on real ranks. One that fails is named with its line and its row, and holds up no other."""

import asyncio
import json
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from tiny import save_tiny_model, tiny_causal_lm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from swift import RLHFArguments
from swift.pipelines.grpo.rewards import RewardError, RewardRole
from swift.ray import RayHelper

pytestmark = pytest.mark.slow

PLUGIN = Path(__file__).parents[2] / "support" / "reward_plugin.py"
CHATS = [[{"role": "user", "content": "ab"}, {"role": "assistant", "content": text}] for text in ("c", "dead beef")]


def line_of(mark):
    return next(
        f"{PLUGIN}:{n}" for n, line in enumerate(PLUGIN.read_text().splitlines(), 1) if line.endswith(f"# {mark}")
    )


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    @contextmanager
    def start(**flags):
        args = RLHFArguments(
            model="m", dataset="d", rlhf_type="grpo", external_plugins=PLUGIN, stall_timeout=1.5, **flags
        )
        (role := RewardRole(args)).check()
        role.folder = tmp_path_factory.mktemp("run")
        role.start(SimpleNamespace(folder=role.folder), None)
        yield role
        role.stop()

    with patch.dict(os.environ, PLUGIN_NOTES=str(tmp_path_factory.mktemp("notes"))):
        RayHelper.initialize(nproc_per_node=1, private=True, use_cpu=True, roles=["reward"])
        yield start
        RayHelper.teardown()


@pytest.fixture(scope="module")
def rewards(started):
    with started(reward_funcs=["faulty", "faulty_async"]) as role:
        yield role


def score(role, *faults):
    async def all_groups():
        serving = asyncio.ensure_future(role.serve())
        await asyncio.sleep(0)
        columns = ({"fault": [fault] * 2, "messages": CHATS, "large": [bytes(2**19)] * 2} for fault in faults)
        groups = asyncio.gather(
            *(role.score(f"rows.jsonl:{n}", ["a", "b"], own, None) for n, own in enumerate(columns, 1))
        )
        await asyncio.wait([serving, groups], return_when=asyncio.FIRST_COMPLETED)
        return (serving if serving.done() else groups).result()

    return np.array(asyncio.run(all_groups()))


@pytest.mark.parametrize(
    ("fault", "says", "mark", "code"),
    [
        ("sleeps", "Faulty gave no answer in 1.5 s", "sleeps", 3),
        ("holds the GIL", "Faulty gave no answer in 1.5 s", "holds the GIL", 3),
        ("waits", "FaultyAsync gave no answer in 1.5 s", "waits", 3),
        ("blocks", "FaultyAsync gave no answer in 1.5 s", "blocks", 3),
        ("raises", "Faulty raised JSONDecodeError", "raises", 1),
        ("exits", "Faulty ended its process", "exits", 1),
        ("NaN", "Faulty returned NaN", "definition", 1),
        ("count", "Faulty returned 1 values for 2 completions", "definition", 1),
        ("text", "which is no list of numbers", "definition", 1),
    ],
)
def test_a_fault_is_named_with_the_plugins_line_and_the_row(rewards, fault, says, mark, code):
    with pytest.raises(RewardError) as raised:
        score(rewards, "none", fault, "none")

    assert says in str(raised.value)
    assert f"at {line_of(mark)}, on the row rows.jsonl:2." in str(raised.value)
    assert raised.value.exit_code == code
    assert json.loads((rewards.folder / "failure.json").read_text())["row"] == "rows.jsonl:2"


def test_none_is_left_out_and_one_crash_is_tried_again(rewards):
    np.testing.assert_equal(score(rewards, "None", "exits once")[:, 0], [[np.nan, 2], [1, 2]])


def test_a_reward_can_end_its_own_child(rewards):
    assert (score(rewards, "has a child") == [1, 2]).all()


def test_coroutines_run_at_once(rewards):
    """In turn, the last would wait for twice --stall_timeout."""
    assert (score(rewards, *["none"] * 6) == [1, 2]).all()


def test_skipping_leaves_out_one_reward_of_one_group_until_many_rows_fail(started):
    with started(reward_funcs=["faulty", "faulty_async"], on_reward_error="skip") as role:
        np.testing.assert_equal(score(role, "sleeps", "none", "blocks")[:, 0], [[np.nan, 2], [1, 2], [1, np.nan]])
        with pytest.raises(RewardError, match="too many to skip"):
            score(role, *["raises"] * 4)


def test_a_reward_model_gives_the_scores_of_transformers(started, tmp_path):
    model = AutoModelForSequenceClassification.from_config(tiny_causal_lm(num_labels=1).config).eval()
    tokenizer = AutoTokenizer.from_pretrained(save_tiny_model(tmp_path, model))
    model.config.pad_token_id = tokenizer.pad_token_id
    with torch.no_grad():
        expected = [model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in CHATS]

    with started(reward_model=tmp_path, reward_model_plugin="doubled") as role:
        assert score(role, "none")[0, :, 0] / 2 == pytest.approx(expected, abs=1e-5)
