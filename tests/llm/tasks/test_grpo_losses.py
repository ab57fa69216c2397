"""With completions fixed, GRPO's losses and gradients are TRL's, on any layout."""

import shutil

import pytest
import torch
from jobs import ENGINES, assert_same_curves, assert_same_weights, cells
from rollouts import (
    ENGINE_LOGPROB,
    GROUP,
    LONGEST,
    TEMPERATURE,
    log_probabilities,
    run_ours,
    trained_by_trl,
    write_prompts,
)

pytestmark = pytest.mark.slow

TWICE = {"num_iterations": 2}


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("prompts") / "prompts.jsonl")


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "grpo", "epsilon": 0.05, "epsilon_high": 0.1, "delta": 1.2},
        {"loss_type": "bnpo", "beta": 0},
        {"loss_type": "dr_grpo"},
        {"loss_type": "dapo", "top_entropy_quantile": 0.4},
        {"loss_type": "cispo", "epsilon_high": 1.05},
        {"loss_type": "sapo"},
        {"importance_sampling_level": "sequence", "epsilon": 0.01},
    ],
    ids=str,
)
def test_each_loss_is_that_of_trl(one_process, tiny_model, prompts, options):
    lines = trained_by_trl(tiny_model, prompts, "lora", options, passes=2)
    run = run_ours(one_process, prompts, "lora", log_entropy=True, **TWICE, **options)

    assert_same_curves(run, lines)
    assert run.column("entropy/mean") == pytest.approx([line["entropy"] for line in lines], abs=1e-4)
    if "delta" in options:
        assert max(run.column("clip_ratio/region_mean")) > 0
        for key in ("kl", "clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean"):
            assert run.column(key) == pytest.approx([line[key] for line in lines], abs=1e-4), key


@pytest.mark.parametrize("layout", [{}, {"padding_free": False, "use_logits_to_keep": False}], ids=["shared", "padded"])
def test_one_step_per_rollout_needs_no_old_probabilities(one_process, tiny_model, prompts, layout):
    run = run_ours(one_process, prompts, "full", **layout)
    assert_same_curves(run, trained_by_trl(tiny_model, prompts, "full"))
    assert all(share > 0 for share in run.column("shared_tokens")) == (not layout)


def without_cut_completions(model, inputs):
    mask = inputs["completion_mask"]
    return {"completion_mask": mask * (mask.sum(1, keepdim=True) < LONGEST)}


@pytest.mark.parametrize("kind", ["grpo", "bnpo", "dapo"])
def test_the_overlong_filter_masks_cut_completions(one_process, tiny_model, prompts, kind):
    lines = trained_by_trl(tiny_model, prompts, "lora", {"loss_type": kind}, change=without_cut_completions)
    assert_same_curves(run_ours(one_process, prompts, "lora", loss_type=kind, overlong_filter=True), lines)


def weighted_by_the_engine(model, inputs):
    ratios = ((log_probabilities(model, inputs, temperature=1) - ENGINE_LOGPROB) / TEMPERATURE).exp()
    return {"advantages": inputs["advantages"][:, None] * ratios.clamp(max=2)}


def test_tokens_are_corrected_for_the_engines_probabilities(one_process, tiny_model, prompts):
    lines = trained_by_trl(tiny_model, prompts, "lora", {"beta": 0}, change=weighted_by_the_engine)
    flags = {"beta": 0, "rollout_importance_sampling_mode": "token_truncate"}
    assert_same_curves(run_ours(one_process, prompts, "lora", **flags), lines)


def leaving_one_out(model, inputs):
    from rollouts import fixed_group

    kl = ((inputs["old_per_token_logps"] - inputs["ref_per_token_logps"]) * inputs["completion_mask"]).sum(1)
    first = next(row for row in range(8) if fixed_group(row)[0][0][0] == inputs["completion_ids"][0, 0])
    rewards = torch.tensor([[reward for _, reward in fixed_group(row)] for row in (first, first + 1)])
    rewards -= 0.04 * kl.view(-1, GROUP)
    return {"advantages": (rewards - (rewards.sum(1, keepdim=True) - rewards) / (GROUP - 1)).flatten()}


def test_rloo_takes_the_kl_term_off_the_reward(one_process, tiny_model, prompts):
    lines = trained_by_trl(tiny_model, prompts, "lora", {"beta": 0}, change=leaving_one_out)
    assert_same_curves(run_ours(one_process, prompts, "lora", advantage_estimator="rloo"), lines)


def fipo(model, inputs):
    mask, advantages = inputs["completion_mask"], inputs["advantages"][:, None]
    log_ratios = (log_probabilities(model, inputs) - inputs["old_per_token_logps"]) * mask
    ahead = torch.arange(mask.shape[1]) - torch.arange(mask.shape[1])[:, None]
    influence = (log_ratios.detach() @ (0.5 ** (ahead / 4) * (ahead >= 0)).T).exp().clamp(1, 1.2)
    gains = torch.minimum(log_ratios.exp() * advantages, log_ratios.exp().clamp(0.8, 1.2) * advantages)
    return -(gains * influence * mask).sum() / mask.sum()


def real(model, inputs):
    mask, total = inputs["completion_mask"], 0
    scores = ((log_probabilities(model, inputs) - inputs["old_per_token_logps"]) * mask).sum(1) / mask.sum(1) / 0.5
    for own, is_good in zip(scores.view(-1, GROUP), inputs["advantages"].view(-1, GROUP) > 0, strict=True):
        total += (-own[is_good]).exp().sum().log1p() + own[~is_good].exp().sum().log1p()
    return total / (len(scores) / GROUP)


@pytest.mark.parametrize(("loss", "flags"), [(fipo, {"fipo_decay_rate": 4}), (real, {})])
def test_the_losses_that_trl_lacks_follow_their_formulas(one_process, tiny_model, prompts, loss, flags):
    run = run_ours(one_process, prompts, "lora", loss_type=loss.__name__, beta=0, **TWICE, **flags)
    assert_same_curves(run, trained_by_trl(tiny_model, prompts, "lora", passes=2, by_hand=loss))


def test_a_checkpoint_in_the_middle_of_a_rollout_resumes_alone(one_process, tiny_model, prompts, tmp_path):
    flags = {"steps_per_generation": 16, "sync_ref_model": True, "ref_model_sync_steps": 1}
    whole = run_ours(one_process, prompts, "full", save_steps=1, **flags)
    assert_same_curves(whole, trained_by_trl(tiny_model, prompts, "full", prompts=4, sync=0.6))

    moved = shutil.copytree(whole.folder / "checkpoint-1", tmp_path / "checkpoint-1")
    resumed = run_ours(one_process, prompts, "full", resume_from_checkpoint=moved, **flags)
    assert resumed.column("loss") == whole.column("loss")
    assert_same_weights(resumed, whole, tolerance=0)


def test_validation_logs_rewards_and_picks_the_best_by_them(one_process, prompts):
    run = run_ours(one_process, prompts, "lora", val_dataset=prompts, save_steps=2)
    assert len(run.column("eval_loss")) == len(run.column("eval_rewards/Fixed/mean")) == 2
    assert run.result["best_metric"] == run.column("eval_reward")[0]


@pytest.mark.gpu
def test_on_a_gpu_the_losses_are_those_of_trl(one_process, tiny_model, prompts):
    run = run_ours(one_process, prompts, "lora", use_cpu=False, torch_dtype="float32", **TWICE)
    assert_same_curves(run, trained_by_trl(tiny_model, prompts, "lora", passes=2))


class TestTwoRanks:
    @pytest.mark.parametrize(
        ("engine", "tuner"),
        cells(ENGINES, ("lora", "full"), quick=[("ddp", "lora"), ("zero3", "full"), ("fsdp", "full")]),
    )
    def test_every_engine_gives_the_losses_of_trl(self, two_ranks, tiny_model, prompts, engine, tuner):
        options, sync = {"loss_type": "dapo", "top_entropy_quantile": 0.4}, 0.6 * (tuner == "full")
        flags = {"steps_per_generation": 8, "sync_ref_model": bool(sync), "ref_model_sync_steps": 1}
        run = run_ours(two_ranks(), prompts, tuner, ranks=2, **options, **flags, **ENGINES[engine])
        assert_same_curves(run, trained_by_trl(tiny_model, prompts, tuner, options, prompts=4, sync=sync))
