"""Every engine and rank count against transformers' Trainer, on real Ray, gloo and DeepSpeed."""

import math
import shutil
import time

import pytest
import torch
from jobs import ENGINES, ZERO3, assert_same_curves, assert_same_weights, cells, shared_ranks
from safetensors.torch import load_file
from tiny import save_tiny_model, tiny_causal_lm, write_rows, write_uneven_chats
from toy_models import chat, toy_tokenizer

from swift.llm.train.loop import DivergedError
from swift.ray import LockstepError

pytestmark = pytest.mark.slow


class TestTwoRanks:
    @pytest.fixture
    def jobs(self, two_ranks):
        return two_ranks()

    @pytest.mark.parametrize(("engine", "tuner"), [(engine, tuner) for engine in ENGINES for tuner in ("lora", "full")])
    def test_losses_norms_and_weights_equal_one_process(self, jobs, trainer_runs, reference_runs, engine, tuner):
        run = jobs.run(tuner_type=tuner, **ENGINES[engine])
        assert_same_curves(run, trainer_runs[tuner][1])
        assert_same_weights(run, reference_runs[tuner])

    @pytest.mark.parametrize(("engine", "tuner"), cells(ENGINES, ["lora", "full"], quick=[("zero3", "lora")]))
    def test_gradient_checkpointing_changes_nothing(self, jobs, trainer_runs, engine, tuner):
        run = jobs.run(tuner_type=tuner, gradient_checkpointing=True, **ENGINES[engine])
        assert_same_curves(run, trainer_runs[tuner][1])

    @pytest.mark.parametrize(
        ("engine", "tuner", "dtype"),
        cells(
            ["ddp", "zero2", "zero3", "zero3_offload", "fsdp"],
            ["lora", "full"],
            ["float32", "bfloat16", "float16"],
            quick=[("zero3", "lora", "bfloat16"), ("zero2", "full", "float16"), ("ddp", "lora", "float32")],
        ),
    )
    def test_a_resumed_run_equals_an_uninterrupted_one_exactly(self, jobs, trainer_runs, engine, tuner, dtype):
        flags = {"tuner_type": tuner, "torch_dtype": dtype, "lora_dropout": 0.3, **ENGINES[engine]}
        whole = jobs.run(save_steps=2, **flags)
        resumed = jobs.run(resume_from_checkpoint=whole.folder / "checkpoint-2", **flags)
        assert whole.column("loss")[0] == pytest.approx(trainer_runs[tuner][1][0]["loss"], rel=0.01)
        assert None not in whole.column("grad_norm")
        assert resumed.column("loss") == whole.column("loss")
        assert_same_weights(resumed, whole, tolerance=0)

    @pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3", "fsdp"])
    def test_a_step_that_is_not_finite_on_one_rank_is_skipped_on_all(self, jobs, engine, tmp_path):
        model = tiny_causal_lm(tie_word_embeddings=False)
        model.get_input_embeddings().weight.data[toy_tokenizer("chatml").convert_tokens_to_ids("Z")] = math.nan
        data = write_rows(tmp_path / "rows.jsonl", [chat("Z" if row == 7 else "a", "b" * row) for row in range(1, 19)])
        flags = {"model": save_tiny_model(tmp_path / "model", model), "dataset": data, "max_steps": 3, "save_steps": 1}
        run = jobs.run(**flags, **ENGINES[engine])
        assert [norm is None for norm in run.column("grad_norm")] == [False, True, False]
        first, second, third = ((run.folder / f"checkpoint-{n}" / "adapter_model.safetensors") for n in (1, 2, 3))
        assert first.read_bytes() == second.read_bytes() != third.read_bytes()
        assert all(torch.isfinite(tensor).all() for tensor in run.weights.values())

    @pytest.mark.parametrize(
        ("engine", "dtype"), cells(ENGINES, ["float32", "bfloat16", "float16"], quick=[("zero3", "float32")])
    )
    def test_a_run_with_no_finite_step_fails(self, jobs, engine, dtype, tmp_path):
        model = tiny_causal_lm()
        model.model.norm.weight.data[0] = math.inf
        flags = {"model": save_tiny_model(tmp_path / "model", model), "output_dir": tmp_path / "run", "max_steps": 1}
        with pytest.raises(DivergedError, match="nothing was learned"):
            jobs.run(torch_dtype=dtype, **flags, **ENGINES[engine])
        assert not list(tmp_path.glob("run/checkpoint-*"))

    def test_latest_goes_on_with_other_ranks_and_another_engine(self, jobs, reference_runs, tmp_path, capfd):
        shutil.copytree(reference_runs["lora"].checkpoint, tmp_path / "checkpoint-5")
        run = jobs.run(max_steps=6, output_dir=tmp_path, resume_from_checkpoint="latest", deepspeed="zero2")
        assert "continuing after step 5" in capfd.readouterr().out
        assert run.checkpoint.parent == tmp_path

    @pytest.mark.parametrize("engine", cells(["ddp", "zero2", "zero3", "fsdp"], quick=[("zero3",)]))
    def test_8bit_adam_follows_adam_and_resumes_exactly(self, jobs, trainer_runs, engine):
        flags = {"tuner_type": "full", "optim": "adamw_8bit", **ENGINES[engine]}
        whole = jobs.run(save_steps=2, **flags)
        assert whole.column("loss") == pytest.approx([line["loss"] for line in trainer_runs["full"][1]], rel=0.01)
        states = [load_file(file) for file in whole.checkpoint.glob("optimizer/8bit-*")]
        assert any(tensor.dtype == torch.uint8 for state in states for tensor in state.values())
        assert_same_weights(jobs.run(resume_from_checkpoint=whole.folder / "checkpoint-2", **flags), whole, tolerance=0)

    def test_model_info_under_zero3_is_unsharded_and_needs_no_collective(self, jobs, trainer_runs):
        jobs.run(deepspeed=ZERO3, max_steps=1)
        trainable, total = trainer_runs["lora"][0].get_nb_trainable_parameters()
        audits = jobs.worker.audit_model_info()
        assert len(audits) == 2
        for info, collectives, held in audits:
            assert f"{total / 1e6:.4f}M Params ({trainable / 1e6:.4f}M Trainable" in info
            assert (collectives, held) == (0, 0)

    @pytest.mark.ends_ranks
    def test_a_gather_on_rank_zero_alone_is_a_lockstep_error(self, jobs):
        jobs.run(deepspeed=ZERO3, max_steps=1)
        started = time.monotonic()
        with pytest.raises(LockstepError, match="gather_on_rank_zero"):
            jobs.worker.gather_on_rank_zero()
        assert time.monotonic() - started < 10


@pytest.mark.full
class TestThreeRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def validated(cls, one_process, tmp_path_factory):
        held_out = write_uneven_chats(tmp_path_factory.mktemp("val") / "val.jsonl", rows=2, seed=3)
        return held_out, one_process.run(val_dataset=held_out, eval_steps=2)

    @pytest.fixture(scope="class")
    @classmethod
    def jobs(cls, tiny_model, uneven_chats, tmp_path_factory):
        with shared_ranks(3, tiny_model, uneven_chats, tmp_path_factory) as jobs:
            yield jobs

    @pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3", "fsdp"])
    def test_training_and_validation_equal_one_process(self, jobs, trainer_runs, validated, engine):
        """The last step of an epoch has one row, and validation two, so some ranks run fillers."""
        held_out, reference = validated
        run = jobs.run(val_dataset=held_out, eval_steps=2, **ENGINES[engine])
        assert_same_curves(run, trainer_runs["lora"][1])
        assert run.column("eval_loss") == pytest.approx(reference.column("eval_loss"), abs=1e-4)

    @pytest.mark.parametrize("tuner", ["lora", "full"])
    def test_a_run_moves_between_engines_and_rank_counts(self, jobs, reference_runs, trainer_runs, tuner):
        flags = {"tuner_type": tuner, "save_steps": 1}
        run = reference_runs[tuner]
        for step, engine in (2, "zero3"), (3, "fsdp"), (4, "zero2"):
            run = jobs.run(resume_from_checkpoint=run.folder / f"checkpoint-{step}", **flags, **ENGINES[engine])
        assert_same_curves(run, trainer_runs[tuner][1])
        assert_same_weights(run, reference_runs[tuner])
