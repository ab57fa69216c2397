"""`swift run` and `swift status`, as a user types them."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ROOT, Command, swift

from swift.cli.run import parse_run
from swift.config.errors import UsageError

HERE = Path(__file__).parent
slow, full = pytest.mark.slow, pytest.mark.full


def status(*words, cwd):
    return json.loads(swift("status", "--json", *words, cwd=cwd).out)


@pytest.mark.parametrize(
    ("line", "count", "module", "rest"),
    [
        (
            "--nproc_per_node 2 a.py --nproc_per_node 9 --help -m -- x",
            2,
            False,
            "a.py --nproc_per_node 9 --help -m -- x",
        ),
        ("--standalone --nnodes=1 --nproc-per-node=3 -m pkg.train --lr-rate=1", 3, True, "pkg.train --lr-rate=1"),
        ("-m --use_ray pkg config.yaml", None, True, "pkg config.yaml"),
        ("--use_ray true --forward_env A B_* --rdzv-backend c10d -- a.py", None, False, "a.py"),
    ],
)
def test_the_scripts_words_pass_untouched(line, count, module, rest):
    args, target, arguments = parse_run(line.split())
    assert (args.nproc_per_node, args.module, [target, *arguments]) == (count, module, rest.split())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--nproc_per_node 2", "Name a script"),
        ("--nnodes 1:4 a.py", "--min_ranks"),
        ("--nproc_per_nod 2 a.py", "Did you mean --nproc_per_node"),
        ("--nproc_per_node 0 a.py", "at least 1"),
        ("--no-python a.sh", "not supported"),
    ],
)
def test_bad_flags_are_explained(line, words):
    with pytest.raises(UsageError, match=words):
        parse_run(line.split())


@slow
def test_what_is_missing_is_named_at_once(tmp_path):
    assert "no script gone.py" in swift("run", "gone.py", cwd=tmp_path, code=2).err
    assert "no module 'gone.train'" in swift("run", "-m", "gone.train", cwd=tmp_path, code=2).err
    assert "no run in" in swift("status", tmp_path, cwd=tmp_path, code=2).err


@slow
def test_a_script_finds_its_process_as_under_torchrun(tmp_path):
    script, words = HERE / "ordinary_script.py", ["--output_dir", "its own", "-m", ""]
    job = Command("run", "--nproc-per-node", 2, "--output_dir", "D", script, *words, cwd=tmp_path, env={"MY_OWN": "1"})
    job.wait_for(lambda: "[rank 0] ready" in job.out and "[rank 1] ready" in job.out)
    line = next(n for n, text in enumerate(script.read_text().splitlines(), 1) if text.endswith("# here"))

    def asleep():
        ranks = status(cwd=tmp_path)["ranks"]
        return all(rank["stack"][0] == f"ordinary_script.py:{line} in main" for rank in ranks) and ranks

    ranks = job.wait_for(asleep, timeout=20)
    assert f"ordinary_script.py:{line}" in swift("status", "D", cwd=tmp_path).out
    job.process.terminate()
    assert job.finish() == 143
    assert status("D", cwd=tmp_path)["state"] == "stopped"

    for rank in (0, 1):
        found = json.loads((tmp_path / f"found-{rank}.json").read_text())
        assert (found["argv"], found["path"], found["cwd"]) == ([str(script), *words], str(HERE), str(tmp_path))
        assert (found["main_thread"], found["torch_came_first"]) == (True, False)
        assert found["results"] == [2, [9], [1, 4], [1, 4]]
        assert found["timeout"] > 86_400
        expected = {
            "RANK": f"{rank}",
            "LOCAL_RANK": f"{rank}",
            "ROLE_RANK": f"{rank}",
            "WORLD_SIZE": "2",
            "MY_OWN": "1",
        }
        assert (expected | {"HOME": os.environ["HOME"]}).items() <= found["environment"].items()
        assert "RAY_AUTH_TOKEN_PATH" not in found["environment"]
        assert (ranks[rank]["pid"], ranks[rank]["collectives"]) == (found["pid"], 1)
        assert f"[rank {rank}] saving\n" in job.out
        assert f"[rank {rank}] to stderr\n" in job.err
        assert "ready" in (tmp_path / f"D/logs/rank-{rank}.log").read_text()


@slow
@full
def test_one_rank_runs_a_module_as_python_does(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/train.py").write_text("import sys\nprint(__name__, __package__, sys.argv, sys.path, dir())")
    expected = subprocess.check_output([sys.executable, "-m", "pkg.train", "-h"], cwd=tmp_path, text=True)
    assert swift("run", "-m", "pkg.train", "-h", cwd=tmp_path).out == f"[rank 0] {expected}"
    assert status(".", cwd=tmp_path)["state"] == "finished"


@slow
@full
def test_a_killed_job_leaves_no_process_and_is_shown_as_killed(tmp_path):
    (tmp_path / "nap.py").write_text("import time\nprint('ready')\ntime.sleep(600)")
    job = Command("run", "--nproc_per_node", 2, "--output_dir", "D", "nap.py", cwd=tmp_path)
    job.wait_for(lambda: job.out.count("ready") == 2)
    job.process.kill()
    assert job.finish() == -signal.SIGKILL
    assert status("D", cwd=tmp_path)["state"] == "killed"


@slow
@full
def test_a_master_port_that_is_taken_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        job = swift("run", "--master_port", squatter.getsockname()[1], __file__, cwd=tmp_path, code=2)
    assert "Address already in use" in job.err


@slow
def test_the_example_is_stopped_and_its_line_named(tmp_path):
    job = swift("run", "--nproc_per_node", 3, ROOT / "examples/count_on_rank_0.py", cwd=tmp_path, code=3)
    assert "rank 0 (suspect): waiting in all_gather(float32[1024])\n      count_on_rank_0.py:10 in" in job.err
    found = status(".", cwd=tmp_path)
    assert (found["state"], found["kind"], found["suspects"]) == ("failed", "mismatch", [0])


@slow
@full
def test_a_peer_lost_in_a_receive_is_not_blamed_on_the_collective_before(tmp_path):
    (tmp_path / "receive.py").write_text(
        "import os, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(torch.ones(4))\n"
        "os.kill(os.getpid(), 9) if dist.get_rank() else dist.recv(torch.ones(2), 1)\n"
    )
    job = swift("run", "--nproc_per_node", 2, "receive.py", cwd=tmp_path, code=1)
    assert "rank 1 (suspect): died" in job.err
    assert "rank 0: lost a peer in a recv\n      receive.py:4 in" in job.err


@slow
@full
def test_frameworks_train_unmodified(tmp_path):
    names = ["trainer", "accelerate", "deepspeed", "fsdp"]
    job = swift("run", "--nproc_per_node", 2, "--use_cpu", HERE / "frameworks.py", "healthy", *names, cwd=tmp_path)
    assert all(f"[rank {rank}] {name} ended" in job.out for rank in (0, 1) for name in names)


@slow
@full
@pytest.mark.parametrize("name", ["deepspeed", "fsdp"])
def test_a_frameworks_own_collectives_are_seen(tmp_path, name):
    words = ["--nproc_per_node", 2, "--use_cpu", "--output_dir", "D", HERE / "frameworks.py", "broken", name]
    job = swift("run", *words, cwd=tmp_path, code=3)
    failure = json.loads((tmp_path / "D/failure.json").read_text())
    assert (failure["kind"], failure["suspects"]) == ("absent_rank", [0]), job.err
    assert "all_gather" in failure["summary"]
    assert failure["ranks"][1]["stack"][0].endswith(f"in {name}")
