"""The fault suite: every scenario on real ranks, on one shared cluster."""

import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from swift.ray import LockstepError, RayHelper, Script, WorkerError

pytestmark = pytest.mark.slow

SCENARIOS = Path(__file__).with_name("scenarios.py")
STALL, BUSY = 5, 60
LIMITS = {"rank_error": 5, "rank_died": 5, "absent_rank": 5, "mismatch": 5, "deadlock": 10, "stall": STALL + 10}


@dataclass(frozen=True)
class Fault:
    name: str
    kind: str
    words: str = ""  # The report holds them.
    suspects: tuple[int, ...] = (1,)
    line_in: str | None = ""  # The function whose marked line is on the suspect's stack, if not the scenario.
    quick: bool = False
    nccl: bool = False
    quick_later: bool = False  # The quick suite runs it with the wait moved.


FAULTS = [
    Fault("one_rank_only", "absent_rank", "barrier", nccl=True),
    Fault("one_rank_only_in_a_new_group", "absent_rank", "barrier", nccl=True),
    Fault("uneven_batches", "absent_rank", "all_reduce", quick=True, nccl=True),
    Fault("generation_ends_early", "absent_rank", line_in=None, nccl=True),
    Fault("leaves_and_lingers", "absent_rank", "left the process group", nccl=True),
    Fault("receive_from_finished", "absent_rank", nccl=True),
    Fault("order_depends_on_process", "mismatch", "gloo aborted", quick=True),
    Fault("extra_metric", "mismatch", "rank 1: all_gather(float32[4])", nccl=True),
    Fault("same_bytes_other_dtype", "mismatch", "rank 1: all_reduce(int32[4])", line_in=None),
    Fault("wider_dtype", "mismatch", "rank 1: all_reduce(float64[1000])"),
    Fault("crossed_groups", "deadlock", "-> waiting for rank 1", quick_later=True, nccl=True),
    Fault("crossed_groups_long_unused", "deadlock", "-> waiting for rank 1"),
    Fault("crossed_handles", "deadlock", "-> waiting for ranks 0, 2"),
    Fault("raises", "rank_error", "ValueError: bad row", line_in="load_row", nccl=True),
    Fault("raises_then_sleeps_in_finally", "rank_error", "ValueError: bad row", line_in="load_row", quick=True),
    Fault("raises_then_waits_and_reraises", "rank_error", "ValueError: bad row", line_in="load_row"),
    Fault("raises_then_blocks_at_exit", "rank_error", "ValueError: bad row", line_in="load_row"),
    Fault("exits_with_a_code", "rank_error", "SystemExit: 7"),
    Fault("killed", "rank_died", "(SIGKILL)", nccl=True),
    Fault("exits_hard", "rank_died", "exit code 9"),
    Fault("crashes", "rank_died", "SIGSEGV"),
    Fault("sleeps", "stall", "held up by rank 1", nccl=True),
    Fault("sleeps_in_a_loop", "stall", "held up by rank 1"),
    Fault("waits_for_an_event", "stall", "held up by rank 1"),
    Fault("forked_heartbeat_holds_the_queue", "stall", "held up by rank 1"),
    Fault("is_stopped", "stall", "stopped"),
    Fault("sleeps_with_the_gil", "stall", "holding the GIL"),
    Fault("spins_with_the_gil", "stall", "holding the GIL", quick=True),
    Fault("others_spin_on_a_handle", "stall"),
    Fault("reads_a_fifo", "stall", line_in="read_image"),
    Fault("loader_thread_reads_a_fifo", "stall", "in read_image"),
    Fault("loader_process_reads_a_fifo", "stall", "in read_image"),
    Fault("stale_build_lock", "stall", "delete `lock`"),
    Fault("own_timeout", "stall", "timeout that the script set itself", nccl=True),
    Fault("port_is_taken", "rank_error", "address already in use", suspects=(0,), line_in="meet_again"),
    Fault("port_is_never_served", "stall"),
    Fault("dead_link", "stall", "check the link", suspects=()),
]
BY_NAME = {fault.name: fault for fault in FAULTS}
LOGGERS = ["wandb", "tensorboard", "tqdm", "thread", "child", "socket", "busy"]


def marked_line(function, mark="# here"):
    lines = SCENARIOS.read_text().splitlines()
    start = next(number for number, line in enumerate(lines) if line.startswith(f"def {function}("))
    number = next(number for number in range(start, len(lines)) if lines[number].endswith(mark))
    return f"scenarios.py:{number + 1} in {function}"


@pytest.fixture(scope="module")
def cluster():
    RayHelper.initialize(
        nproc_per_node=3, private=True, use_cpu=True, stall_timeout=STALL, ddp_timeout=BUSY, start_ahead=False
    )
    yield
    RayHelper.teardown()


@pytest.fixture
def run(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    RayHelper.attach(tmp_path)
    return lambda *words: RayHelper.run_script(Script(str(SCENARIOS), words))


def use(monkeypatch, backend):
    """ "later" is gloo with NCCL's way of waiting."""
    monkeypatch.setenv("SCENARIO_BACKEND", "nccl" if backend == "nccl" else "gloo")
    monkeypatch.setenv("SCENARIO_WAIT", backend)
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "200")


def full_unless(quick):
    return () if quick else pytest.mark.full


@pytest.fixture
def check(run, tmp_path, capsys):
    def check(fault, limit=None):
        with pytest.raises(WorkerError if fault.kind.startswith("rank_") else LockstepError) as caught:
            run("broken", fault.name)
        took = time.time() - max(map(float, re.findall(r"began at ([\d.]+)", capsys.readouterr().out)))
        report, failure = str(caught.value), json.loads((tmp_path / "failure.json").read_text())
        print(f"After {took:.1f} s:\n{report}")

        assert (failure["kind"], failure["suspects"]) == (fault.kind, list(fault.suspects))
        assert fault.words in report
        assert len(report.splitlines()) <= 40
        if fault.line_in is not None:
            line, suspect = marked_line(fault.line_in or fault.name), failure["ranks"][(*fault.suspects, 0)[0]]
            assert line in suspect["stack"] or line in suspect["collective"]["issued_at"]
            assert line in report
        elif fault.kind == "absent_rank":
            assert marked_line("reduce", "# waits") in report
        assert took < (limit or LIMITS[fault.kind])
        return report

    return check


@pytest.mark.parametrize(
    ("fault", "backend"),
    [pytest.param(f, "gloo", id=f.name, marks=full_unless(f.quick)) for f in FAULTS]
    + [pytest.param(f, "later", id=f"{f.name}-later", marks=full_unless(f.quick_later)) for f in FAULTS]
    + [pytest.param(f, "nccl", id=f"{f.name}-nccl", marks=pytest.mark.gpu) for f in FAULTS if f.nccl],
)
def test_a_fault_gets_its_verdict_suspect_and_line_in_time(check, monkeypatch, fault, backend):
    use(monkeypatch, backend)
    report = check(fault)
    if fault.name == "sleeps":
        assert marked_line("reduce", "# waits") in report


@pytest.mark.parametrize(
    "backend", ["gloo", pytest.param("later", marks=pytest.mark.full), pytest.param("nccl", marks=pytest.mark.gpu)]
)
def test_healthy_twins_and_legal_patterns_finish(run, tmp_path, monkeypatch, capsys, backend):
    use(monkeypatch, backend)
    twins = [fault.name for fault in FAULTS if backend != "nccl" or fault.nccl]
    run("healthy", *twins, "retries", "legal_patterns", "coalesced_patterns", "groups_without_names", "ends_early")
    assert sorted(re.findall(r"\[rank (\d)\] done", capsys.readouterr().out)) == ["1", "2"]
    assert not (tmp_path / "failure.json").exists()


@pytest.mark.parametrize(
    ("loggers", "name", "backend"),
    [
        pytest.param("tqdm thread child socket", "sleeps", "later"),
        pytest.param("tqdm thread child socket", "sleeps", "nccl", marks=pytest.mark.gpu),
        *(pytest.param(logger, "reads_a_fifo", "gloo", marks=pytest.mark.full) for logger in LOGGERS),
        *(
            pytest.param(" ".join(LOGGERS[:-1]), name, "later", marks=pytest.mark.full, id=f"all-{name}")
            for name in (
                *("sleeps_in_a_loop", "waits_for_an_event", "sleeps_with_the_gil", "crossed_groups", "dead_link"),
                *("loader_thread_reads_a_fifo", "loader_process_reads_a_fifo", "stale_build_lock"),
            )
        ),
    ],
)
def test_a_logger_hides_no_fault(check, monkeypatch, loggers, name, backend):
    use(monkeypatch, backend)
    monkeypatch.setenv("SCENARIO_LOGGERS", loggers)
    check(BY_NAME[name])


@pytest.mark.full
@pytest.mark.parametrize(
    "names",
    [
        "computes compiles downloads writes_slowly",
        "waits_for_a_writer_thread waits_for_a_loader_thread waits_for_a_loader_process waits_on_a_pipe",
        "computes_beside_its_collective waits_for_a_pipeline",
    ],
)
def test_slow_work_beside_loggers_is_left_alone(run, monkeypatch, capsys, names):
    use(monkeypatch, "later")
    monkeypatch.setenv("SCENARIO_LOGGERS", " ".join(LOGGERS[:-1]))
    monkeypatch.setenv("SCENARIO_SLOW", str(STALL + 4))
    run("healthy", *names.split())
    assert capsys.readouterr().out.count("] done") == 3


@pytest.mark.full
def test_a_rank_that_only_prints_is_stopped_at_the_longer_timeout(check):
    check(Fault("prints_for_ever", "stall", "(--ddp_timeout)"), limit=BUSY + 10)


@pytest.mark.full
def test_a_slow_shutdown_is_left_alone(run, monkeypatch):
    monkeypatch.setenv("SCENARIO_SLOW", str(STALL + 3))
    began = time.monotonic()
    run("healthy", "shuts_down_slowly")
    assert time.monotonic() - began > STALL + 3


@pytest.mark.parametrize(
    ("names", "seconds"),
    [
        pytest.param(["computes"], 3 * STALL, id="three-timeouts", marks=pytest.mark.full),
        pytest.param(["compiles"], STALL + 2, id="child"),
        pytest.param(["downloads"], STALL + 3, id="socket", marks=pytest.mark.full),
        pytest.param(
            ["computes_in_long_calls", "writes_slowly", "reports_progress"],
            STALL + 3,
            id="other",
            marks=pytest.mark.full,
        ),
    ],
)
def test_slow_work_on_one_rank_is_named_and_left_alone(run, monkeypatch, capsys, caplog, names, seconds):
    monkeypatch.setenv("SCENARIO_SLOW", str(seconds))
    run("healthy", *names)
    assert capsys.readouterr().out.count("] done") == 3
    assert "for rank 1, slow but working" in caplog.text


@pytest.mark.full
def test_the_probe_survives_a_rank_that_collects_garbage(run, monkeypatch, capsys):
    monkeypatch.setenv("SCENARIO_SLOW", "3")
    run("healthy", "collects_garbage_slowly")
    assert capsys.readouterr().out.count("] done") == 3
