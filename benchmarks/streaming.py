"""Time to step 1, memory and disk of a streamed `swift sft`, against the number of rows.

.venv/bin/python benchmarks/streaming.py [--model MODEL] [--steps N] [ROWS...]

Beyond 100,000 rows the data set is a folder of links to one file, so that it needs no disk.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import workload

ROWS_IN_A_FILE = 100_000
SCALE = 0.02
TIMEOUT = 1800


def write_data(folder: Path, rows: int) -> Path:
    folder.mkdir()
    first = workload.write_chats(folder / "part-0.jsonl", min(rows, ROWS_IN_A_FILE), SCALE)
    for number in range(1, rows // ROWS_IN_A_FILE):
        os.link(first, folder / f"part-{number}.jsonl")
    return folder


def last_step(run: Path) -> int:
    with suppress(OSError, IndexError):
        return int(json.loads((run / "logging.jsonl").read_text().split("\n")[-2])["step"])
    return 0


def usage(driver: psutil.Process, run: Path) -> tuple[int, int]:
    """The resident memory of the job's processes, and the size of its prepared rows."""
    memory = disk = 0
    for process in (driver, *driver.children(recursive=True)):
        with suppress(psutil.Error):
            memory += process.memory_info().rss
    for folder, _, names in (entry for scratch in run.glob(".rows-*") for entry in os.walk(scratch)):
        with suppress(OSError):
            disk += sum(os.path.getsize(os.path.join(folder, name)) for name in names)
    return memory, disk


def measure(model: str, rows: int, steps: int, folder: Path) -> None:
    run = folder / "run"
    flags = {"model": model, "dataset": write_data(folder / "data", rows), "output_dir": run, "add_version": False}
    flags |= {"streaming": True, "max_steps": 10**9, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    command = [sys.executable, "-m", "swift", "sft", *(f"--{name}={value}" for name, value in flags.items())]
    began, first, memory, disk = time.monotonic(), 0.0, 0, 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
        try:
            while (step := last_step(run)) < steps:
                if job.poll() is not None or time.monotonic() - began > TIMEOUT:
                    job.kill()
                    raise SystemExit(f"The job ended at step {step}.\n{job.communicate()[1]}")
                first = first or (time.monotonic() - began if step else 0.0)
                memory, disk = map(max, (memory, disk), usage(psutil.Process(job.pid), run))
                time.sleep(0.2)
        finally:
            job.send_signal(signal.SIGTERM)
    print(f"| {rows:,} | {first:.1f} s | {memory / 2**30:.2f} GiB | {disk / 2**20:.1f} MiB |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=workload.SMOL_LM)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("rows", type=int, nargs="*", default=[1000, 1_000_000, 100_000_000])
    args = parser.parse_args()
    print("| Rows | To step 1 | Peak memory | Peak disk |\n|---|---|---|---|", flush=True)
    for count in args.rows:
        with tempfile.TemporaryDirectory() as scratch:
            measure(args.model, count, args.steps, Path(scratch))
