"""Runs everything that needs a GPU, and ends in one table for a bug report. `make test-gpu` calls this.

The exit code is 0 if every part passed, 1 if any did not, and 2 without a GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import psutil

ROOT = Path(__file__).resolve().parents[1]
PYTEST = (sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short")
LOOK_SECONDS = 40
STOP_SECONDS = 3
"""How long a part that is past its deadline may take to end by itself."""

# This runs in a process of its own, so that a driver that hangs or crashes cannot take the report with it.
LOOK = """
import json, torch
found = {}
if torch.cuda.is_available():
    gpu = torch.cuda.get_device_properties(0)
    size = f"{gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"
    found["GPU"] = f"{torch.cuda.device_count()} x {gpu.name}, {size}"
    found["torch"] = f"{torch.__version__}, CUDA {torch.version.cuda}"
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "missing"
print(json.dumps(found))
"""


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    seconds: float
    """Its share of the time. It also gets what the parts before it have left unused."""


@dataclass(frozen=True)
class Outcome:
    name: str
    result: str
    seconds: float
    detail: str


PARTS = (
    Part("Fast path against the plain one", (*PYTEST, "tests/llm/model", "tests/llm/train/test_gpu_training.py"), 45),
    Part("Sizing against real memory", (*PYTEST, "tests/llm/train/memory", "tests/llm/train/test_run_flags.py"), 30),
    Part("Compiled layers against uncompiled", (*PYTEST, "tests/llm/train/test_speed_choices.py"), 55),
    Part("1.7B benchmark", (sys.executable, "benchmarks/speed.py", "1.7B", "--short"), 65),
    Part("1.7B DPO benchmark", (sys.executable, "benchmarks/dpo.py", "1.7B", "--short"), 45),
    Part("DPO and GRPO", (*PYTEST, "tests/llm/tasks", "tests/pipelines/grpo"), 60),
    Part("1.7B longest row", (sys.executable, "benchmarks/longest_row.py", "1.7B", "--seconds", "65"), 65),
    Part("Ranks forked from a warm process", (*PYTEST, "tests/swift_ray/test_warm_restarts.py"), 30),
    Part("Fault suite on NCCL", (*PYTEST, "tests/swift_ray/lockstep"), 175),
)


def describe_machine() -> dict[str, str] | str:
    """The versions for the table, or the reason why there is no GPU to test."""
    try:
        look = subprocess.run([sys.executable, "-c", LOOK], capture_output=True, text=True, timeout=LOOK_SECONDS)
    except subprocess.TimeoutExpired:
        return f"torch did not find one within {LOOK_SECONDS} s"
    if look.returncode:
        return f"torch failed to look for one ({last_line(look.stderr)})"
    if not (found := json.loads(last_line(look.stdout))):
        return "torch sees none"
    driver = "unknown"
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        driver = last_line(subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout)
    return {"GPU": found.pop("GPU"), "Driver": driver, **found}


def run_part(part: Part, deadline: float, log: Path) -> Outcome:
    began, junit = time.monotonic(), log.with_suffix(".xml")
    variables = os.environ | {"PYTEST_ADDOPTS": f"--junitxml={junit}", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    try:
        with log.open("w") as output:
            process = psutil.Popen(part.command, cwd=ROOT, env=variables, stdout=output, stderr=subprocess.STDOUT)
    except OSError as error:
        return Outcome(part.name, "FAILED", 0, f"it did not start: {error}")
    code = wait_and_clean_up(process, deadline)
    seconds, last = time.monotonic() - began, last_line(log.read_text(errors="replace"))
    if code is None:
        return Outcome(part.name, "TIMED OUT", seconds, last)
    passed, summary = summarize_tests(junit) or (True, last)
    return Outcome(part.name, "FAILED" if code else "passed" if passed else "SKIPPED", seconds, summary)


def wait_and_clean_up(process: psutil.Popen, deadline: float) -> int | None:
    """Returns the exit code, or None at the deadline. No descendant is left to hold the GPU's memory."""
    family = {process}
    try:
        while (code := process.poll()) is None and time.monotonic() < deadline:
            with suppress(psutil.Error):  # They are noted early, since an orphan no longer shows as a descendant.
                family |= set(process.children(recursive=True))
            time.sleep(0.2)
        return code
    finally:
        for member in family:
            with suppress(psutil.Error):
                member.terminate()
        for member in psutil.wait_procs(family, timeout=STOP_SECONDS)[1]:
            with suppress(psutil.Error):
                member.kill()


def summarize_tests(junit: Path) -> tuple[bool, str] | None:
    """Whether any test passed, and the counts with the first failures. A part that is not pytest gives None."""
    try:
        cases = list(ElementTree.parse(junit).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return None
    failed = [case.get("name") for case in cases if any(child.tag in ("failure", "error") for child in case)]
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = len(cases) - len(failed) - skipped
    names = f": {', '.join(map(str, failed[:3]))}" if failed else ""
    return passed > 0, f"{passed} passed, {skipped} skipped, {len(failed)} failed{names}"


def last_line(text: str) -> str:
    return next(reversed(text.strip().splitlines()), "").strip()


def table(machine: dict[str, str], outcomes: Sequence[Outcome]) -> str:
    rows = [("Check", "Result", "Seconds", "Detail"), ("---",) * 4]
    rows += [(name, "", "", text) for name, text in machine.items()]
    rows += [(one.name, one.result, f"{one.seconds:.0f}", one.detail[:300].replace("|", "/")) for one in outcomes]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(parts: Sequence[Part] = PARTS) -> int:
    deadline = time.monotonic()  # Looking at the machine counts against the parts' time.
    if isinstance(machine := describe_machine(), str):
        print(f"make test-gpu needs a CUDA GPU, and {machine}.", file=sys.stderr)
        return 2
    logs, outcomes = Path(tempfile.mkdtemp(prefix="swift-test-gpu-")), []
    print(f"Each part's output goes to {logs}.", flush=True)
    for number, part in enumerate(parts, start=1):
        deadline += part.seconds
        print(f"{number}/{len(parts)} {part.name}, for up to {deadline - time.monotonic():.0f} s", flush=True)
        outcomes.append(run_part(part, deadline, logs / f"part-{number}.log"))
    print(f"\n{table(machine, outcomes)}")
    return int(any(outcome.result != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
