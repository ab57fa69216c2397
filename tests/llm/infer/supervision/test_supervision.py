"""Engines that die, stall and drop replies: a small real server process in vLLM's place."""

import json

import pytest
from answers import read_lines, responses
from commands import Command, swift
from tiny import write_rows
from toy_models import chat

from swift.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture
def job(fake, tiny_model, tmp_path):
    def words(texts, *more):
        rows = write_rows(tmp_path / "rows.jsonl", [chat(f"[{text}]", id=number) for number, text in enumerate(texts)])
        files = [f"--model={tiny_model}", f"--val_dataset={rows}", f"--result_path={tmp_path}/out.jsonl"]
        return ["infer", *files, f"--output_dir={tmp_path}/logs", *fake.flags, *more]

    return words


@pytest.mark.parametrize(
    ("poison", "evidence"), [("die", "RuntimeError: shape mismatch"), ("stall", "in stuck_in_a_kernel")]
)
def test_a_row_that_brings_the_engine_down_twice_is_set_aside(job, fake, tmp_path, capfd, poison, evidence):
    texts = ["a" * 99, "b", poison, "c", "d"]
    assert main(job(texts, "--stall_timeout=2")) == 0
    assert responses(tmp_path / "out.jsonl") == [None if text == poison else text for text in texts]
    assert "rows.jsonl:3: set aside" in read_lines(tmp_path / "out.jsonl")[2]["error"]
    assert evidence in (report := capfd.readouterr().err)
    assert f"In flight: {tmp_path}/rows.jsonl:3." in report
    assert len(fake.starts) <= 3


def test_a_reply_that_breaks_off_or_never_comes_is_asked_for_again_without_a_restart(job, fake, tmp_path):
    texts = ["drop", "mute", *["a" * 200] * 4]
    assert main(job(texts, "--stall_timeout=2", "--vllm_max_num_seqs=3")) == 0
    assert responses(tmp_path / "out.jsonl") == texts
    assert len(fake.starts) == 1


def test_a_streamed_row_is_asked_again_too(job, tmp_path):
    assert main(job(["drop"], "--stream")) == 0
    assert responses(tmp_path / "out.jsonl") == ["drop"]


@pytest.mark.parametrize(
    ("how", "text", "code", "words"),
    [
        ("crash", "a", 1, "ValueError: no kernel for this head size"),
        ("hang", "a", 3, "has done no work for"),
        ("logged hang", "a", 3, "has done no work for"),
        ("", "die", 1, "which is --max_restarts"),
    ],
)
def test_an_engine_that_cannot_go_on_ends_the_job_with_its_cause(
    job, tmp_path, capfd, monkeypatch, how, text, code, words
):
    monkeypatch.setenv("FAKE_VLLM", how)
    assert main(job([text], "--stall_timeout=2", "--max_restarts=0")) == code
    assert words in capfd.readouterr().err
    assert json.loads((tmp_path / "logs" / "failure.json").read_text())["kind"] == (
        "stall" if code == 3 else "engine_died"
    )


@pytest.mark.full
@pytest.mark.parametrize("how", ["read", "logged read", "compile", "load"])
def test_an_engine_that_starts_slowly_is_left_alone(job, fake, monkeypatch, how):
    monkeypatch.setenv("FAKE_VLLM", how)
    assert main(job(["a"], "--stall_timeout=3", "--max_restarts=0")) == 0
    assert len(fake.starts) == 1


def test_an_engine_meets_on_loopback_with_no_launchers_variables_and_the_adapters_rank(job, fake, adapter, monkeypatch):
    for name, value in {
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": "x",
        "http_proxy": "http://127.0.0.1:9",
    }.items():
        monkeypatch.setenv(name, value)
    assert main(job(["a"], f"--adapters={adapter}")) == 0
    ((words, variables, _),) = (start.values() for start in fake.starts)
    assert "--host 127.0.0.1" in " ".join(words)
    assert "--max-lora-rank 16" in " ".join(words)
    assert variables["VLLM_HOST_IP"] == "127.0.0.1" and "127.0.0.1" in variables["no_proxy"]  # noqa: PT018
    assert not variables.keys() & {"TORCHELASTIC_USE_AGENT_STORE", "MASTER_ADDR"}


@pytest.mark.full
def test_after_a_kill_the_same_command_loses_and_doubles_nothing(job, fake, tmp_path):
    texts, out = [str(number) * (1 + number * 7 % 20) for number in range(1100)], tmp_path / "out.jsonl"
    first = Command(*(words := job(texts, "--vllm_max_num_seqs=32")), cwd=tmp_path)
    first.wait_for(lambda: out.exists() and out.read_text().count("\n") > 200)
    first.process.kill()
    first.finish()
    fake.assert_all_ended()
    assert out.read_text().count("\n") < 1100
    assert main(words) == 0
    assert [(line["id"], line["response"]) for line in read_lines(out)] == list(enumerate(texts))
    assert main(words) == 0
    assert len(fake.starts) == 2
    assert main([*words, "--max_new_tokens=5"]) == 2


@pytest.mark.full
def test_replicas_on_ray_share_the_rows_and_outlive_a_death(job, fake, tmp_path):
    texts = [*map(str, range(40)), "die"]
    words = job(texts, "--tensor_parallel_size=2", "--vllm_max_num_seqs=4")
    command = swift(*words, cwd=tmp_path, env={"NPROC_PER_NODE": "4"})
    assert "2 replicas of tensor parallel 2" in command.out
    assert responses(tmp_path / "out.jsonl") == [*texts[:-1], None]
