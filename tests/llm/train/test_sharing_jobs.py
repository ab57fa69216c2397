"""Whole jobs whose rows open alike."""

import json
import logging

import pytest
import torch
from dense_attention import dense_varlen
from jobs import ENGINES, Jobs, assert_same_curves, assert_same_weights
from tiny import write_rows
from tiny_vision import WITH_VIDEO, noise
from toy_models import chat

from swift.llm.data.batching.loader import BatchLoader
from swift.llm.data.media import pixels
from swift.llm.model.kernels import attention
from swift.llm.train import trainer
from swift.llm.train.memory.planner import MemoryPlanner

pytestmark = pytest.mark.slow

TRAIN_ALL = {"tuner_type": "full", "freeze_vit": False, "freeze_aligner": False}


def recorded(run):
    return json.loads((run.folder / "args.json").read_text())["share_prefixes"]


def assert_trains_alike(shared, separate):
    assert_same_curves(shared, [line for line in separate.result["log_history"] if "loss" in line])
    assert shared.column("eval_loss") == pytest.approx(separate.column("eval_loss"), abs=1e-4)
    assert min(shared.column("shared_tokens")) > 0 == max(separate.column("shared_tokens"))


@pytest.fixture(scope="module")
def jobs(tiny_model, tmp_path_factory):
    systems = ["Answer in few words. " * 4, "Be very exact. " * 5, "Answer in few words. " * 3, None]
    rows = [chat("abc"[: n % 3] + "d" * n, "fed " * (n % 4) + "e", system=systems[n % 5 % 4]) for n in range(12)]
    return Jobs(tiny_model, write_rows(tmp_path_factory.mktemp("systems") / "rows.jsonl", rows), tmp_path_factory)


@pytest.fixture(scope="module")
def separate(jobs):
    return jobs.run(share_prefixes=False, val_dataset=jobs.defaults["dataset"])


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Rows with the same image and other questions, the same text and another image, and the same two images."""
    folder = tmp_path_factory.mktemp("pictures")
    for seed, name in enumerate("ab"):
        noise(64, 48, seed).save(folder / f"{name}.png")
    a, b, system = str(folder / "a.png"), str(folder / "b.png"), "Look closely at all of it."
    rows = [
        chat("<image>What?", "a cat", system=system, images=[a]),
        chat("<image>What?", "a dog", system=system, images=[b]),
        chat("<image> or <image>?", "both", system=system, images=[b, a]),
        chat("<image>Is it?", "yes", system=system, images=[a]),
        chat("No picture", "no", system=system),
        chat("<image> or <image>?", "neither", system=system, images=[b, a]),
    ]
    return write_rows(folder / "rows.jsonl", rows)


def test_sharing_changes_no_loss_and_is_reported(jobs, separate, capfd):
    run = jobs.run(val_dataset=jobs.defaults["dataset"])
    assert_trains_alike(run, separate)
    assert (recorded(run), recorded(separate)) == (True, False)
    out = " ".join(capfd.readouterr().out.split())
    assert "padding-free, shared prefixes" in out
    assert "sharing saved" in out


def test_one_line_says_why_nothing_is_shared(jobs, capfd):
    run = jobs.run(neftune_noise_alpha=5, max_steps=1)
    assert (recorded(run), run.column("shared_tokens")) == (False, [0])
    assert capfd.readouterr().out.count("Prefixes are not shared: NEFTune") == 1


@pytest.mark.parametrize("share", [None, False])
def test_a_resume_with_dropout_is_exact_and_keeps_the_choice(jobs, share):
    flags = {"lora_dropout": 0.3, "max_steps": 3}
    whole = jobs.run(save_steps=1, share_prefixes=share, **flags)
    resumed = jobs.run(resume_from_checkpoint=whole.folder / "checkpoint-1", **flags)
    assert_same_weights(resumed, whole, tolerance=0)
    assert recorded(resumed) == all(resumed.column("shared_tokens")) == (share is None)


def test_a_checkpoint_from_before_sharing_resumes_without_it(jobs, caplog):
    flags = {"lora_dropout": 0.3, "max_steps": 3}
    whole = jobs.run(save_steps=1, share_prefixes=False, **flags)
    path = whole.folder / "checkpoint-1" / "args.json"
    args, size = json.loads(path.read_text()), path.stat().st_size
    del args["share_prefixes"]
    args["given_flags"].remove("share_prefixes")
    path.write_text(json.dumps(args).ljust(size))  # The manifest has the file's size.
    assert_same_weights(jobs.run(resume_from_checkpoint=path.parent, **flags), whole, tolerance=0)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    jobs.run(resume_from_checkpoint=path.parent, share_prefixes=True, **flags)
    assert "--share_prefixes was False" in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("checkpointing", [False, True])
def test_traced_layers_share_and_compile_nothing_after_the_start(
    jobs, separate, monkeypatch, forbid_recompiling, caplog, checkpointing
):
    fit = MemoryPlanner.fit

    def then_forbid_compiling(self, once_sized):
        sizing = fit(self, once_sized)
        forbid_recompiling()
        return sizing

    torch._dynamo.reset()
    monkeypatch.setattr(MemoryPlanner, "fit", then_forbid_compiling)
    monkeypatch.setattr(trainer, "best_kernel", lambda *_: "FA2")
    monkeypatch.setattr(attention.varlen, "varlen_attn", dense_varlen)
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx_inner", lambda graph, *_, **__: lambda args: graph(*args)
    )
    run = jobs.run(torch_compile=True, gradient_checkpointing=checkpointing)
    assert_same_curves(run, [line for line in separate.result["log_history"] if "loss" in line])
    assert all(run.column("shared_tokens"))
    assert "slower" not in caplog.text


@pytest.mark.parametrize(
    "family", ["qwen3_vl", "llava", *(pytest.param(one, marks=pytest.mark.full) for one in WITH_VIDEO[1:])]
)
def test_a_shared_image_is_decoded_once_and_runs_through_the_tower_once(alone, vlm, pictures, family, monkeypatch):
    flags = vlm(family) | TRAIN_ALL | {"dataset": pictures, "max_steps": 1, "max_tokens_per_micro_batch": 1000}
    load, read_image, reads, sizes = BatchLoader.load, pixels.read_image, [], []

    def counting_load(self, step):
        reads.clear()
        batches = load(self, step)
        sizes.append((len(reads), sum(len(batch.media["pixel_values"]) for batch in batches.micro_batches)))
        return batches

    monkeypatch.setattr(pixels, "read_image", lambda *args: reads.append(args[0]) or read_image(*args))
    monkeypatch.setattr(BatchLoader, "load", counting_load)
    assert_trains_alike(alone.run(**flags), alone.run(share_prefixes=False, **flags))
    (decoded, shared_pixels), (_, separate_pixels) = sizes
    assert (decoded, shared_pixels * 7) == (4, separate_pixels * 4)


class TestTwoRanks:
    @pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp"])
    def test_every_engine_gives_the_losses_of_separate_rows(self, two_ranks, jobs, separate, engine):
        data = jobs.defaults["dataset"]
        assert_trains_alike(two_ranks(dataset=data).run(val_dataset=data, **ENGINES[engine]), separate)

    @pytest.mark.parametrize("engine", ["zero3", pytest.param("fsdp", marks=pytest.mark.full)])
    def test_shared_images_train_beside_dummy_media(self, two_ranks, alone, vlm, pictures, engine):
        flags = vlm("qwen3_vl") | TRAIN_ALL | {"dataset": pictures, "max_steps": 2}
        assert_trains_alike(two_ranks().run(**flags, **ENGINES[engine]), alone.run(share_prefixes=False, **flags))
