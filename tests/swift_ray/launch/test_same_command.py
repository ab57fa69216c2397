"""NNODES: the same command on each of two machines."""

import json
import signal

import pytest
from jobs import ZERO3
from network import assert_nothing_is_left, needs_nft, needs_root
from runs import assert_same_run, failure, losses, reached

pytestmark = [pytest.mark.slow, needs_root, pytest.mark.timeout(500)]
full = pytest.mark.full

SCRIPT = """
import os, socket, sys, torch, torch.distributed as dist
dist.init_process_group()
total = torch.tensor(dist.get_rank())
dist.all_reduce(total)
print("seen", dist.get_rank(), os.environ["GROUP_RANK"], socket.gethostname(), os.environ["MINE"], total.item())
dist.barrier()
if dist.get_rank() == 1:
    raise ValueError("planted")
dist.destroy_process_group()
"""
DIES_ONCE = """
import os
from swift.callbacks import TrainerCallback, callbacks_map

class Dies(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if (state.global_step, args.process_index) == (10, 1) and not os.path.exists(f"{args.output_dir}/incidents"):
            os.kill(os.getpid(), 9)

callbacks_map["dies"] = Dies
"""


@pytest.fixture
def start(pair, tmp_path):
    def on(node, *words, ranks=2, **variables):
        # As in ms-swift's examples, node 0 is told its loopback address.
        place = {"NNODES": "2", "NODE_RANK": str(node), "MASTER_ADDR": pair[0].ip if node else "127.0.0.1"}
        return pair[node].swift(*words, cwd=tmp_path, env=place | {"NPROC_PER_NODE": str(ranks)} | variables)

    yield on
    assert_nothing_is_left(*pair)
    assert not list(tmp_path.rglob(".swift-token-*"))


def test_a_script_runs_on_both_nodes_and_both_exit_with_its_code(start, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    second, first = (start(node, "run", "train.py", ranks=1, MINE=f"of-{node}") for node in (1, 0))
    assert (first.finish(), second.finish()) == (1, 1), first.err
    assert "seen 0 0 machine-0 of-0 1" in first.out
    assert "seen 1 1 machine-1 of-1 1" in first.out
    assert "ValueError: planted" in second.err


@full
def test_two_nodes_under_zero3_give_one_process_losses(start, job, one_process_run, tmp_path):
    nodes = [start(node, "sft", *job(deepspeed=json.dumps(ZERO3))) for node in (0, 1)]
    assert [node.finish(450) for node in nodes] == [0, 0], nodes[0].err
    assert_same_run(tmp_path / "run", one_process_run, 1e-4)


@full
@pytest.mark.parametrize("in_silence", [False, pytest.param(True, marks=needs_nft)])
def test_a_killed_node_that_is_started_again_rejoins(pair, start, job, one_process_run, tmp_path, in_silence):
    flags = job(save_steps=16, snapshot_steps=1, rows_a_rank=2)
    first, second = (start(node, "sft", *flags, ranks=1) for node in (0, 1))
    first.wait_for(reached(tmp_path / "run", 10))
    if in_silence:
        pair[1].cut_off()
    second.process.kill()
    assert_nothing_is_left(pair[1])
    if in_silence:
        first.wait_for(lambda: "Restart 1" in first.err)
        pair[1].sh("nft delete table inet cut")
    again = start(1, "sft", *flags, ranks=1)
    assert (first.finish(), again.finish()) == (0, 0), first.err
    assert "on 2 ranks\n" in first.out
    assert first.err.count("was lost with a node's memory") == 1
    assert_same_run(tmp_path / "run", one_process_run, 1e-4)


@full
def test_each_node_keeps_its_ranks_snapshots_over_a_restart(start, job, one_process_run, tmp_path):
    flags = job(snapshot_steps=1, rows_a_rank=2, fsdp="fsdp2", external_plugins=tmp_path / "dies.py", callbacks="dies")
    (tmp_path / "dies.py").write_text(DIES_ONCE)
    nodes = [start(node, "sft", *flags, ranks=1) for node in (0, 1)]
    assert [node.finish(450) for node in nodes] == [0, 0], nodes[0].err
    assert "after step 9, on 2 ranks, from a snapshot" in nodes[0].out
    assert_same_run(tmp_path / "run", one_process_run, 1e-4)


@full
def test_sigterm_on_any_node_saves_and_ends_them_all(start, job, tmp_path):
    first, second = (start(node, "sft", *job(max_steps=100_000), ranks=1) for node in (0, 1))
    first.wait_for(reached(tmp_path / "run", 3))
    second.process.send_signal(signal.SIGTERM)
    assert (first.finish(60), second.finish(60)) == (143, 143), first.err
    assert (tmp_path / "run" / f"checkpoint-{losses(tmp_path / 'run')[-1][0]}" / "manifest.json").exists()


@full
@needs_nft
def test_both_sides_of_a_partition_end(pair, start, job, tmp_path):
    first, second = (start(node, "sft", *job(max_steps=100_000, max_restarts=0), ranks=1) for node in (0, 1))
    first.wait_for(reached(tmp_path / "run", 3))
    pair[1].cut_off()
    assert first.finish(60) == 3, first.err
    assert failure(tmp_path / "run")["summary"].startswith("Node 1 at machine-1")
    assert second.finish(120) == 1
    assert "lost node 0" in second.err


@pytest.mark.parametrize(("node", "words"), [(0, "Node 1 of 2 did not arrive"), (1, "Node 0 did not answer")])
def test_a_node_that_never_arrives_is_named(start, job, node, words):
    alone = start(node, "sft", *job(placement_timeout=1))
    assert alone.finish(60) == 2
    assert words in alone.err


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"NNODES": "3", "RAY_AUTH_TOKEN": "ours"}, "has NNODES 3, and node 0 has 2"),
        pytest.param({"RAY_AUTH_TOKEN": "another"}, "has a wrong token", marks=full),
    ],
)
def test_a_node_that_does_not_belong_is_named_on_both(start, tmp_path, second, words):
    (tmp_path / "train.py").touch()
    nodes = [start(0, "run", "train.py", RAY_AUTH_TOKEN="ours"), start(1, "run", "train.py", **second)]
    assert [node.finish(60) for node in nodes] == [2, 2]
    assert all(f"Node 1 (10.77.0.2) {words}" in node.err for node in nodes)


def test_a_mistake_on_node_0_ends_the_others(start, job):
    nodes = [start(node, "sft", *job(dataset="missing.jsonl")) for node in (0, 1)]
    assert [node.finish(60) for node in nodes] == [2, 2]
    assert "missing.jsonl" in nodes[1].err
