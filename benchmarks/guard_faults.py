"""Seconds from each fault of the suite to the launcher's exit, under `swift run` and under torchrun.

    scripts/loopback-only .venv/bin/python benchmarks/guard_faults.py [NAME...]

Both get the same shortened timeout. The defaults are 180 s for the guard, and 1,800 s for torch on gloo.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from swift.system import processes

SUITE = Path(__file__).parents[1] / "tests/swift_ray/lockstep"
BIN = Path(sys.executable).parent


def measure(launcher: list[str], name: str, variables: dict[str, str], limit: float) -> tuple[str, Path]:
    folder = Path(tempfile.mkdtemp(prefix="guard-"))
    log, command = folder / "log", [*launcher, "--nproc_per_node=3", str(SUITE / "scenarios.py"), "broken", name]
    with log.open("w") as file:
        job = subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=file, stderr=file)
    while True:
        ended = job.poll() is not None
        began = max(map(float, re.findall(r"began at (\d+\.\d+)", log.read_text())), default=time.time())
        if ended:
            return f"{time.time() - began:.1f} s, exit {job.returncode}", folder
        if time.time() - began > limit:
            root = psutil.Process(job.pid)
            processes.kill([*processes.descendants(root), root])
            return f"still running at {limit:.0f} s", folder
        time.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Scenarios; by default all.")
    parser.add_argument("--timeout", type=float, default=10)
    options = parser.parse_args()
    names = options.names or re.findall(r'Fault\("(\w+)"', (SUITE / "test_scenarios.py").read_text())
    limit = options.timeout + 15
    print("| Fault | Verdict | `swift run` | torchrun |\n|---|---|---|---|")
    for name in names:
        guarded = [str(BIN / "swift"), "run", "--use_cpu", "--output_dir=.", f"--stall_timeout={options.timeout}"]
        ours, folder = measure(guarded, name, {}, limit)
        kind = json.loads(report.read_text())["kind"] if (report := folder / "failure.json").exists() else "none"
        variables = {"SCENARIO_TIMEOUT": f"{options.timeout}", "GLOO_SOCKET_IFNAME": "lo"}
        theirs, _ = measure([str(BIN / "torchrun"), "--master_addr=127.0.0.1"], name, variables, limit)
        print(f"| `{name}` | `{kind}` | {ours} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
