"""Jobs on a Ray cluster that was started by hand on two machines."""

import json
import os
import tempfile

import pytest
from jobs import ZERO3
from network import RAY_PORT, TOKEN, needs_nft, needs_root
from runs import assert_same_run, failure, reached

pytestmark = [pytest.mark.slow, needs_root, pytest.mark.timeout(500)]
full = pytest.mark.full


@pytest.fixture
def submit(pair, job, tmp_path):
    def start(second_node=None, env=TOKEN, cpus=(2, 2), **flags):
        pair[0].start_ray(scratch, head=pair[0], cpus=cpus[0])
        pair[1].start_ray(scratch, head=pair[0], cpus=cpus[1], env=second_node)
        address = {"RAY_ADDRESS": f"{pair[0].ip}:{RAY_PORT}"}
        return pair[0].swift("sft", *job(use_ray=True, nproc_per_node=4, **flags), cwd=tmp_path, env=env | address)

    with tempfile.TemporaryDirectory(dir="/tmp", prefix="", ignore_cleanup_errors=True) as scratch:
        yield start


@full
def test_two_nodes_under_zero3_give_one_process_losses(submit, one_process_run, tmp_path):
    command = submit(deepspeed=json.dumps(ZERO3))
    assert command.finish(450) == 0, command.err
    assert_same_run(tmp_path / "run", one_process_run, 1e-4)
    hosts = [rank["host"] for rank in json.loads((tmp_path / "run" / "status.json").read_text())["ranks"]]
    assert hosts[0] == hosts[1] != hosts[2] == hosts[3]


@full
def test_a_job_outlives_a_node_with_fewer_ranks(pair, submit, one_process_run, tmp_path):
    command = submit(min_ranks=2, save_steps=4)
    command.wait_for(reached(tmp_path / "run", 10))
    pair[1].crash()
    assert command.finish(300) == 0, command.err
    assert "on 2 ranks" in command.out
    assert "machine-1" in failure(tmp_path / "run", "incidents/failure-1.json")["summary"]
    assert_same_run(tmp_path / "run", one_process_run, 1e-4)


@full
def test_a_job_that_splits_its_rows_shrinks_to_a_multiple_of_the_split(pair, submit, one_process_run, tmp_path):
    command = submit(cpus=(3, 1), min_ranks=2, save_steps=4, sequence_parallel_size=2)
    command.wait_for(reached(tmp_path / "run", 10))
    pair[1].crash()
    assert command.finish(300) == 0, command.err
    assert "on 2 ranks" in command.out
    assert_same_run(tmp_path / "run", one_process_run, 1e-4)


@full
@needs_nft
def test_a_partition_ends_in_a_verdict(pair, submit, tmp_path):
    command = submit(max_steps=100_000, placement_timeout=3)
    command.wait_for(reached(tmp_path / "run", 3))
    pair[1].cut_off()
    assert command.finish(90) == 3, command.err
    assert "machine-1 (10.77.0.2)" in failure(tmp_path / "run")["summary"]
    assert "--min_ranks" in command.err


@full
def test_the_node_that_is_not_ready_is_named(pair, submit, tmp_path):
    (other := tmp_path / "site" / "peft-0.1.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: peft\nVersion: 0.1\n")
    (tmp_path / "run").mkdir()
    pair[1].sh(f"mount -t tmpfs none {tmp_path}/run")
    command = submit(second_node={"PYTHONPATH": os.fspath(other.parent)})
    assert command.finish() == 2, command.err
    assert "Node machine-1 (10.77.0.2) does not see the output folder" in command.err
    assert "Node machine-1 (10.77.0.2) has peft 0.1" in command.err
    assert "machine-0" not in command.err


@full
@pytest.mark.parametrize(
    ("env", "words"), [({}, "it needs a token"), ({"RAY_AUTH_TOKEN": "wrong"}, "refuses the token in RAY_AUTH_TOKEN")]
)
def test_a_missing_or_wrong_token_is_explained(submit, env, words):
    command = submit(env=env)
    assert command.finish(60) == 2
    assert words in command.err
    assert "Traceback" not in command.err
