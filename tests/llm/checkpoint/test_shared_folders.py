"""Jobs that share an output folder: each finds its own checkpoints, and leaves the others' as they are."""

import json
import shutil
from pathlib import Path

import pytest
from jobs import Jobs, assert_same_weights
from tiny import save_tiny_model, tiny_causal_lm, write_uneven_chats

from swift import sft_main
from swift.config.errors import UsageError
from swift.pipelines.train import driver

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(scope="module")
def jobs(tiny_model, uneven_chats, tmp_path_factory):
    jobs = Jobs(tiny_model, uneven_chats, tmp_path_factory)
    jobs.defaults |= {"max_steps": 2, "save_steps": 1, "save_total_limit": 2, "resume_from_checkpoint": "latest"}
    return jobs


@pytest.fixture(scope="module")
def finished(jobs):
    return jobs.run().folder


@pytest.fixture(params=["with job.json", pytest.param("without job.json", marks=pytest.mark.full)])
def out(request, finished, tmp_path):
    """A copy of a finished job's folder. Earlier releases wrote no job.json."""
    shutil.copytree(finished, out := tmp_path / "out", symlinks=True)
    for manifest in out.glob("checkpoint-*/manifest.json") if request.param == "without job.json" else ():
        content = json.loads(manifest.read_text())
        content["files"].pop("job.json", None)
        manifest.write_text(json.dumps(content))
        manifest.with_name("job.json").unlink(missing_ok=True)
    return out


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return {path: path.readlink() if path.is_symlink() else path.read_bytes() for path in paths}


def steps_in(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-*"))


def assert_trains_beside(jobs, out, capfd, cause, **flags):
    before = contents(out)
    run = jobs.run(output_dir=out, **{"max_steps": 3} | flags)
    shown, notes = capfd.readouterr()
    assert before.items() <= contents(out).items()
    assert run.checkpoint.parent.parent == out
    assert "continuing" not in shown
    assert cause in notes
    return run


def test_a_job_on_other_data_starts_afresh_beside_and_each_goes_on_with_its_own(jobs, out, tmp_path, capfd):
    other = write_uneven_chats(tmp_path / "b.jsonl", rows=13, seed=1)
    beside = assert_trains_beside(jobs, out, capfd, "--dataset", dataset=other).checkpoint.parent
    jobs.run(output_dir=out, dataset=other, max_steps=4)
    assert "continuing after step 3" in capfd.readouterr().out
    jobs.run(output_dir=out, max_steps=3)
    assert "continuing after step 2" in capfd.readouterr().out
    assert (steps_in(out), steps_in(beside)) == ([2, 3], [3, 4])


@pytest.mark.parametrize("out", ["with job.json", "without job.json"], indirect=True)
def test_a_path_with_other_contents_is_other_data(jobs, out, uneven_chats, capfd):
    original = uneven_chats.read_bytes()
    try:
        write_uneven_chats(uneven_chats, rows=13, seed=1)
        assert_trains_beside(jobs, out, capfd, "--dataset had other contents")
    finally:
        uneven_chats.write_bytes(original)


@pytest.mark.full
def test_a_model_in_a_folder_of_the_same_name_is_another_model(jobs, out, tiny_model, tmp_path, capfd):
    model = tiny_causal_lm(tie_word_embeddings=True)
    model.model.norm.weight.data[0] = 2
    assert_trains_beside(jobs, out, capfd, "--model", model=save_tiny_model(tmp_path / tiny_model.name, model))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gradient_accumulation_steps", 3),
        *(
            pytest.param(*flag, marks=pytest.mark.full)
            for flag in {
                "seed": 1,
                "weight_decay": 0.0,
                "system": "Be brief.",
                "lora_rank": 4,
                "warmup_steps": 1,
                "tuner_type": "full",
                "torch_dtype": "bfloat16",
                "loss_scale": "all",
                "max_length": 100,
                "packing": True,
            }.items()
        ),
    ],
)
def test_a_flag_that_affects_the_weights_makes_another_job(jobs, out, capfd, name, value):
    assert_trains_beside(jobs, out, capfd, f"--{name} was", **{name: value})


@pytest.mark.full
def test_a_deepspeed_files_values_are_part_of_the_job(jobs, out, capfd):
    assert_trains_beside(jobs, out, capfd, "--max_grad_norm was 1.0", deepspeed={"gradient_clipping": 0.5})


@pytest.mark.full
def test_a_shorter_job_does_not_pass_off_a_longer_ones_model(jobs, out, capfd):
    assert assert_trains_beside(jobs, out, capfd, "more steps", max_steps=1).checkpoint.name == "checkpoint-1"


@pytest.mark.full
def test_a_job_that_resumes_nothing_overwrites_nothing(jobs, out, capfd):
    assert_trains_beside(jobs, out, capfd, "--seed was 42", resume_from_checkpoint=None, seed=1)


def test_moved_files_and_flags_that_leave_the_weights_alone_go_on(jobs, out, tmp_path, monkeypatch, capfd):
    shutil.copytree(jobs.defaults["model"], tmp_path / "moved")
    shutil.copy(jobs.defaults["dataset"], tmp_path / "moved.jsonl")
    monkeypatch.chdir(tmp_path)
    flags = {"model": "./moved", "dataset": "out/../moved.jsonl", "logging_steps": 2, "gradient_checkpointing": True}
    flags |= {"torch_dtype": "float32", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    jobs.run(output_dir=out, max_steps=-1, num_train_epochs=1, **flags)
    assert "continuing after step 2" in capfd.readouterr().out
    assert steps_in(out) == [2, 3]


def test_a_named_checkpoint_goes_on_and_is_pruned_only_by_its_own_job(jobs, out):
    before = contents(out)
    flags = {"output_dir": out, "resume_from_checkpoint": out / "checkpoint-2", "max_steps": 4, "save_total_limit": 1}
    fork = jobs.run(learning_rate=1e-3, **flags)
    assert (fork.column("step"), steps_in(fork.checkpoint.parent)) == ([1, 2, 3, 4], [4])
    assert before.items() <= contents(out).items()
    jobs.run(**flags)
    assert (steps_in(out), steps_in(fork.checkpoint.parent)) == ([4], [4])


@pytest.mark.parametrize("add_version", [pytest.param(True, marks=pytest.mark.full), False])
def test_each_job_of_a_sweep_trains_its_own_and_resumes_its_own(jobs, tmp_path, add_version):
    shared = {"output_dir": tmp_path, "add_version": add_version, "lr_scheduler_type": "constant"}
    for rate in (1e-3, 3e-3):
        assert jobs.run(learning_rate=rate, max_steps=1, **shared).column("learning_rate") == [rate]
    for rate in (1e-3, 3e-3):
        run = jobs.run(learning_rate=rate, **shared)
        assert run.column("learning_rate") == [rate, rate]
    assert_same_weights(run, jobs.run(learning_rate=3e-3, lr_scheduler_type="constant"), tolerance=0)


def test_a_job_that_ends_while_another_chooses_its_folder_is_left_alone(jobs, finished, tmp_path, monkeypatch):
    lock = driver.run_folder

    def after_the_other_job(folder, add_version):
        shutil.copytree(finished / "checkpoint-2", folder / "checkpoint-2")
        return lock(folder, add_version)

    monkeypatch.setattr(driver, "run_folder", after_the_other_job)
    with pytest.raises(UsageError, match="has just written"):
        jobs.run(output_dir=tmp_path, seed=1)


def test_a_runs_args_json_repeats_the_job_and_keeps_what_was_given(finished, tmp_path):
    given = json.loads((finished / "args.json").read_text())["given_flags"]
    assert ("lora_dropout" in given, "torch_dtype" in given) == (True, False)
    shutil.copytree(finished, out := tmp_path / "out")
    clipping = '{"gradient_clipping": 1.0}'
    sft_main([str(finished / "args.json"), "--output_dir", str(out), "--max_steps", "3", "--deepspeed", clipping])
    assert steps_in(out) == [2, 3]
    repeated = json.loads((out / "args.json").read_text())["given_flags"]
    assert ("deepspeed" in repeated, "max_grad_norm" in repeated) == (True, False)


def test_a_version_1_checkpoint_is_found_by_latest(jobs, tiny_model, tmp_path, capfd):
    shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "out" / "checkpoint-2")
    flags = {"model": shutil.copytree(tiny_model, tmp_path / "tiny"), "lora_rank": 2, "target_modules": "q_proj"}
    jobs.run(output_dir=tmp_path / "out", max_steps=5, **flags)
    assert "continuing after step 2" in capfd.readouterr().out


def test_a_version_1_job_file_still_names_its_job(jobs, finished, tmp_path, capfd):
    """The file has no digest of the model, whose bytes depend on the libraries that build it."""
    shutil.copytree(finished / "checkpoint-2", folder := tmp_path / "checkpoint-2")
    shutil.copy(FIXTURES / "job-v1" / "job.json", folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"]["job.json"] = (folder / "job.json").stat().st_size
    (folder / "manifest.json").write_text(json.dumps(manifest))
    jobs.run(output_dir=tmp_path, max_steps=3)
    assert "continuing after step 2" in capfd.readouterr().out


def test_a_mistyped_adapter_does_not_make_another_jobs_run_its_own(jobs, out, tmp_path):
    before = contents(out)
    with pytest.raises(UsageError, match="nowhere"):
        jobs.run(output_dir=out, adapters=(str(tmp_path / "nowhere"),), max_steps=4, save_total_limit=1)
    assert contents(out) == before


@pytest.mark.full
def test_a_job_that_began_from_its_own_output_folder_finds_its_run_again(jobs, out):
    first, again = (jobs.run(output_dir=out, adapters=(str(out),)) for _ in range(2))
    assert first.checkpoint.parent.parent == out
    assert again.checkpoint == first.checkpoint
