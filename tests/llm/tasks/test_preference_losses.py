"""Each preference loss equals TRL's over several steps, and is the same however a step is cut up."""

import pytest
import torch
from jobs import ENGINES, cells
from preferences import run_ours, trained_by_trl, write_preferences
from tiny import save_tiny_model
from transformers import AutoModelForSequenceClassification

pytestmark = pytest.mark.slow

DPO = ["sigmoid", "hinge", "ipo", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop", "sft"]
SMOOTHED = {"label_smoothing": 0.2}
MIXED = {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0], "beta": 0.3}
WEIGHTS = {"desirable_weight": 0.7, "undesirable_weight": 1.5}
LD = {"ld_alpha": 0.4, "label_smoothing": 0.1}
# Each case is our flags, the oracle, and its options.
CASES = {
    **{name: ({"loss_type": name}, "dpo", {"loss_type": [name]}) for name in DPO},
    **{
        name: ({"loss_type": name, **SMOOTHED}, "dpo", {"loss_type": [name], **SMOOTHED})
        for name in ("robust", "exo_pair", "aot", "aot_unpaired")
    },
    "mixed": (MIXED, "dpo", MIXED),
    "rpo": ({"rpo_alpha": 0.5}, "dpo", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
    "ld": (LD, "by hand", LD),
    "kto": ({"rlhf_type": "kto", **WEIGHTS}, "kto", WEIGHTS),
    "apo_zero_unpaired": (
        {"rlhf_type": "kto", "loss_type": "apo_zero_unpaired"},
        "kto",
        {"loss_type": "apo_zero_unpaired"},
    ),
    **{
        f"cpo_{name}": ({"rlhf_type": "cpo", "loss_type": name}, "pairs", {"loss_type": name, "beta": 0.1})
        for name in ("sigmoid", "hinge", "ipo")
    },
    "simpo": (
        {"rlhf_type": "simpo", **SMOOTHED},
        "pairs",
        {"loss_type": "simpo", "beta": 2, "simpo_gamma": 1, **SMOOTHED},
    ),
    "orpo": ({"rlhf_type": "orpo"}, "pairs", {"loss_type": "orpo", "beta": 0.1}),
    "rm": ({"rlhf_type": "rm", "center_rewards_coefficient": 0.1}, "rm", {"center_rewards_coefficient": 0.1}),
}
SAME_IN_TRL = ("rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logits/rejected", "kl")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_preferences(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")


@pytest.fixture(scope="session")
def classifier(tiny_model, tmp_path_factory):
    """Both sides must start from the same score head."""
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    return save_tiny_model(tmp_path_factory.mktemp("classifier"), model)


@pytest.fixture
def compare(tiny_model, classifier, data):
    def compare(jobs, case, tuner, **more):
        (flags, oracle, options), model = CASES[case], classifier if case == "rm" else tiny_model
        run = run_ours(jobs, data, tuner, model=model, **{"rlhf_type": "dpo"} | flags | more)
        lines = trained_by_trl(model, data, tuner, oracle, options)
        assert run.column("loss") == pytest.approx([line["loss"] for line in lines], abs=1e-4)
        for key in ("grad_norm", *filter(lines[0].__contains__, SAME_IN_TRL)):
            assert run.column(key) == pytest.approx([float(line[key]) for line in lines], rel=1e-4, abs=1e-4), key
        return run

    return compare


@pytest.mark.parametrize("case", CASES)
def test_lora_equals_trl(one_process, compare, case):
    compare(one_process, case, "lora")


@pytest.mark.parametrize("case", ["sigmoid", "aot", "kto", "orpo", "rm"])
def test_full_training_of_one_padded_row_at_a_time_equals_trl(one_process, compare, case):
    run = compare(one_process, case, "full", max_tokens_per_micro_batch=1, padding_free=False)
    assert case != "kto" or max(run.column("kl")) > 0


class TestTwoRanks:
    @pytest.mark.parametrize(
        ("case", "engine", "tuner"),
        cells(
            ["mixed", "aot_unpaired", "kto", "simpo", "orpo", "rm"],
            ["ddp", "zero2", "zero3", "fsdp"],
            ["lora", "full"],
            quick=[
                *(("mixed", "zero3", "lora"), ("mixed", "fsdp", "full"), ("aot_unpaired", "ddp", "lora")),
                *(("kto", "zero3", "full"), ("kto", "fsdp", "lora"), ("rm", "zero3", "lora"), ("rm", "fsdp", "full")),
            ],
        ),
    )
    def test_every_engine_equals_trl_and_validates_alike(
        self, two_ranks, one_process, compare, case, engine, tuner, tmp_path
    ):
        """The last step of validation has one row, so one rank runs a filler."""
        held_out = {"val_dataset": write_preferences(tmp_path / "val.jsonl", rows=7, seed=1)}
        ours, alone = (
            compare(two_ranks(), case, tuner, **held_out, **ENGINES[engine]),
            compare(one_process, case, tuner, **held_out),
        )
        for key in "eval_loss", "eval_rewards/chosen", "eval_rewards/margins":
            assert ours.column(key) == pytest.approx(alone.column(key), abs=1e-4), key
