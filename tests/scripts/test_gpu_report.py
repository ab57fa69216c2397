"""The runner behind `make test-gpu`, with stand-ins for the parts that need a GPU."""

import importlib.util
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
SPEC = importlib.util.spec_from_file_location("gpu_report", ROOT / "scripts" / "gpu_report.py")
report = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(report)

HANGS = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "60"], start_new_session=True).pid, flush=True)
time.sleep(60)
"""


@pytest.fixture
def rows_of(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(report, "LOOK", """print('{"GPU": "1 x H100", "torch": "2.14", "NCCL": "2.30"}')""")
    monkeypatch.setattr(report, "STOP_SECONDS", 0.1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run(*parts):
        code = report.main([report.Part(*part) for part in parts])
        lines = capsys.readouterr().out.split("\n\n")[-1].splitlines()
        cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
        return code, {name: (result, detail) for name, result, _, detail in cells}

    return run


def test_it_goes_on_after_a_failure_and_a_hang_and_ends_in_one_table(rows_of):
    began = time.monotonic()
    code, rows = rows_of(
        ("fails", ["sh", "-c", "echo 'a | b'; exit 3"], 1),
        ("missing", ["/no/such/program"], 0),
        ("hangs", [sys.executable, "-c", HANGS], 2),
        ("works", ["echo", "9 tokens"], 5),
    )
    assert time.monotonic() - began < 9
    assert code == 1
    assert [rows[name][0] for name in ("fails", "missing", "hangs")] == ["FAILED", "FAILED", "TIMED OUT"]
    assert (rows["fails"][1], rows["works"], rows["NCCL"][1]) == ("a / b", ("passed", "9 tokens"), "2.30")
    assert {"GPU", "Driver", "torch"} < rows.keys()
    child = int(rows["hangs"][1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert rows_of(("works", ["true"], 5))[0] == 0


@pytest.mark.full
def test_failed_tests_are_named_and_skipped_ones_do_not_pass(rows_of, tmp_path):
    (file := tmp_path / "test_it.py").write_text(
        "import pytest\ndef test_good(): pass\ndef test_bad(): 1 / 0\ndef test_absent(): pytest.skip()\n"
    )
    command = [sys.executable, "-m", "pytest", str(file)]
    code, rows = rows_of(("all", command, 60), ("skips", [*command, "-k", "absent"], 60))
    assert (code, rows["skips"][0]) == (1, "SKIPPED")
    assert rows["all"] == ("FAILED", "1 passed, 1 skipped, 1 failed: test_bad")


def test_the_deadlines_add_up_to_under_ten_minutes_and_the_parts_exist():
    assert sum(part.seconds for part in report.PARTS) + report.STOP_SECONDS < 10 * 60
    paths = [word for part in report.PARTS for word in part.command if word.startswith(("tests/", "benchmarks/"))]
    assert all((ROOT / path).exists() for path in paths)


def test_every_gpu_test_is_in_a_part():
    run = [ROOT / word for part in report.PARTS for word in part.command if word.startswith("tests/")]
    marked = [file for file in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.gpu\b", file.read_text())]
    assert marked
    assert [file for file in marked if not any(map(file.is_relative_to, run))] == []


@pytest.mark.parametrize(
    ("room", "deadline", "tries", "found"),
    [
        (57, math.inf, [16, 32, 64, 48, 56], (56, True)),
        (999, math.inf, [16, 32, 64, 128], (128, False)),
        (999, -math.inf, [16], (16, False)),
        (9, math.inf, [16], (0, True)),
    ],
)
def test_the_search_for_the_longest_row(monkeypatch, room, deadline, tries, found):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    search, tried = importlib.import_module("longest_row").search, []
    assert search(lambda tokens: tried.append(tokens) or tokens <= room, 16, 128, deadline) == found
    assert tried == tries


@pytest.mark.full
def test_without_a_gpu_it_says_so_and_exits_2():
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, SPEC.origin], env=variables, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (2, "make test-gpu needs a CUDA GPU, and torch sees none.\n")
