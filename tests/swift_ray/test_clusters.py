"""Private clusters and the user's own: placement, and that nothing outlives the driver."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from swift.config.errors import UsageError
from swift.ray import PlacementError, RayHelper
from swift.ray.driver import discovery
from swift.system import processes

pytestmark = pytest.mark.slow
full = pytest.mark.full
DRIVER = str(Path(__file__).with_name("stuck_driver.py"))
PORT = 6399
ADDRESS = f"127.0.0.1:{PORT}"
RESERVED = """
import ray
ray.init(address="auto", logging_level="ERROR")
print([group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"])
"""


@RayHelper.worker(group=["default", "judge"])
class Worker:
    @RayHelper.function("default")
    def read(self, *names):
        return [os.environ.get(name) for name in names]

    @RayHelper.function("judge", collect="first")
    def read_judge(self, name):
        return os.environ.get(name)


def two_groups(gpus, judge):
    return {
        "nproc_per_node": 4,
        "train": {"device": "GPU", "ranks": gpus, "workers": ["default"]},
        "side": {"device": judge, "ranks": 1, "workers": ["judge"]},
    }


@pytest.fixture(autouse=True)
def teardown():
    yield
    RayHelper.teardown()


@pytest.fixture
def short_tmp(monkeypatch):
    """A temporary folder short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield Path(folder)


@pytest.fixture(scope="module")
def head():
    """A cluster as a user would start it, with 1 CPU and 3 logical GPUs. Yields the variables that lead to it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "a-token-for-tests",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [str(Path(sys.executable).with_name("ray")), "start", "--head", "--block", f"--port={PORT}"]
        command += ["--num-cpus=1", "--num-gpus=3", "--include-dashboard=false", "--disable-usage-stats"]
        environment = os.environ | variables | {"HOME": folder, "CUDA_VISIBLE_DEVICES": "0,1,2"}
        process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            wait_until(Path(folder, "ray", "ray_current_cluster").exists, seconds=120)
            yield variables
        finally:
            processes.kill([*process.children(recursive=True), process])
            process.wait()


@pytest.fixture
def users_cluster(head, monkeypatch):
    for name, value in head.items():
        monkeypatch.setenv(name, value)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def placement_groups():
    return subprocess.run([sys.executable, "-c", RESERVED], capture_output=True, text=True, check=True).stdout.strip()


def end_a_job(number, folder):
    """Run the driver, end it by a signal or normally, and wait for all that it started to go."""
    command = [sys.executable, DRIVER, "block" if number else "finish", str(folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(command, start_new_session=True, text=True, **pipes) as driver:
        try:
            started = [psutil.Process(pid) for _ in range(2) for pid in json.loads(driver.stdout.readline())]
            started += driver.children(recursive=True)
            if number:
                os.killpg(driver.pid, number)  # To the whole group, as a terminal does.
            output, errors = driver.communicate(timeout=15)
        finally:
            processes.kill([driver])
    wait_until(lambda: not any(map(processes.alive, started)), seconds=10 if number == signal.SIGKILL else 2)
    assert driver.returncode == {signal.SIGINT: 130, signal.SIGTERM: 143}.get(number, -number)
    assert output == ""
    assert errors == ""


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, *(pytest.param(number, marks=full) for number in (signal.SIGINT, signal.SIGTERM, 0))]
)
def test_nothing_outlives_the_driver_of_a_private_cluster(short_tmp, tmp_path, number):
    end_a_job(number, tmp_path)
    wait_until(lambda: not list(short_tmp.iterdir()), seconds=5)


@pytest.mark.parametrize("delay", [0, pytest.param(2, marks=full)])
def test_teardown_does_not_wait_for_the_cluster_to_start(short_tmp, delay):
    before = set(psutil.Process().children(recursive=True))
    RayHelper.initialize(private=True, use_cpu=True)
    time.sleep(delay)
    started = set(psutil.Process().children(recursive=True)) - before
    RayHelper.teardown()
    assert started
    assert not any(map(processes.alive, started))
    assert not list(short_tmp.iterdir())


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_private_cluster_contacts_nothing(short_tmp, tmp_path):
    trace = tmp_path / "trace"
    command = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", trace]
    subprocess.run([*command, sys.executable, DRIVER, "finish", tmp_path], stdin=subprocess.DEVNULL, check=True)
    connects = "".join(line for line in trace.read_text().splitlines() if "connect(" in line)
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', connects))
    assert "127.0.0.1" in addresses or "::ffff:127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in connects


@full
def test_a_private_cluster_uses_the_named_gpus_and_hides_them_from_cpu_ranks(monkeypatch):
    monkeypatch.setattr(discovery, "local_gpus", lambda: ["4", "5", "6", "7"])
    RayHelper.initialize(two_groups([1, 3], judge="CPU"), private=True)
    worker = Worker()
    assert worker.read("CUDA_VISIBLE_DEVICES", "LOCAL_RANK") == [["5,7", "0"], ["5,7", "1"]]
    assert worker.read_judge("CUDA_VISIBLE_DEVICES") == ""


@full
def test_the_callers_own_ray_is_used_and_left_running(short_tmp):
    script = f"""
import os, ray
from swift.ray import RayHelper

@RayHelper.worker("default")
class Worker:
    @RayHelper.function("default")
    def node(self):
        return ray.get_runtime_context().get_node_id()

ray.init(num_cpus=1, include_dashboard=False, _temp_dir={str(short_tmp)!r})
RayHelper.initialize({{"a": {{"device": "CPU", "ranks": 2, "workers": ["default"]}}}})
assert Worker().node() == [ray.get_runtime_context().get_node_id()] * 2
RayHelper.teardown()
assert ray.get(ray.remote(lambda: 1).remote()) == 1
"""
    (short_tmp / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {"HOME": str(short_tmp), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_an_address_where_nothing_listens_is_refused():
    with pytest.raises(UsageError, match="Cannot reach a Ray cluster"):
        RayHelper.initialize(address=f"127.0.0.1:{PORT + 1}")


@pytest.mark.full
def test_groups_get_their_own_gpus_and_only_forwarded_variables(users_cluster, monkeypatch):
    for name in ("NCCL_DEBUG", "MINE", "UNRELATED"):
        monkeypatch.setenv(name, "WARN")
    RayHelper.initialize(two_groups(2, judge="GPU"), address=ADDRESS, forward_env=["MINE"])
    worker = Worker()
    (first, zero), (second, one) = worker.read("CUDA_VISIBLE_DEVICES", "LOCAL_RANK")
    assert (first, zero, one) == (second, "0", "1")
    assert sorted([*first.split(","), worker.read_judge("CUDA_VISIBLE_DEVICES")]) == ["0", "1", "2"]
    assert worker.read("NCCL_DEBUG", "MINE", "UNRELATED") == [["WARN", "WARN", None]] * 2


def test_a_placement_on_the_users_cluster_waits_visibly_and_not_for_ever(users_cluster, caplog):
    RayHelper.initialize(two_groups(4, judge="CPU"), placement_timeout=3)
    with pytest.raises(PlacementError, match="4 GPUs needed, 3 available"):
        Worker()
    assert "Waiting for room" in caplog.text
    assert placement_groups() == "[]"


@full
def test_without_a_count_every_gpu_of_the_cluster_is_taken(users_cluster):
    RayHelper.initialize()
    assert (RayHelper.device("default"), RayHelper.world_size("default")) == ("GPU", 3)


@full
def test_a_wrong_token_is_a_usage_error(users_cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "another")
    with pytest.raises(UsageError, match=r"(?i)token"):
        RayHelper.initialize(address=ADDRESS)


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, *(pytest.param(number, marks=full) for number in (signal.SIGINT, signal.SIGTERM, 0))]
)
def test_nothing_outlives_the_driver_on_the_users_cluster(users_cluster, tmp_path, number):
    end_a_job(number, tmp_path)
    assert placement_groups() == "[]"
