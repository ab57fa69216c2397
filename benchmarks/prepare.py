"""Time and memory to prepare rows, and to find them in the cache again. Each size runs in a process of its own.

.venv/bin/python benchmarks/prepare.py [ROWS...]
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import workload

from swift import TrainArguments
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.cache import prepare_cached
from swift.llm.data.store.request import DataRequest
from swift.llm.model.loading.source import find_model
from swift.llm.tasks.sft import Sft

SCALE = 0.05


def measure(data: Path) -> None:
    tokenizer, seconds = find_model(workload.SMOL_LM).tokenizer(), []
    for name in ("first", "second"):
        began = time.monotonic()
        rows = prepare_cached(
            DataRequest(
                TrainArguments(model="m", dataset=data).settings(DataSettings),
                Sft(),
                tokenizer,
                4096,
                data.parent / name,
                datetime.now(),
            )
        )
        seconds.append(time.monotonic() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    counts = f"{len(rows.train):,} | {rows.train.tokens.sum():,}"
    print(f"| {counts} | {seconds[0]:.1f} s | {seconds[1]:.2f} s | {peak:.2f} GiB |")


if __name__ == "__main__" and sys.argv[-1].endswith(".jsonl"):
    measure(Path(sys.argv[-1]))
elif __name__ == "__main__":
    print("| Rows | Tokens | First run | From the cache | Driver's peak |\n|---|---|---|---|---|", flush=True)
    for count in map(int, sys.argv[1:] or (100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as folder:
            path = workload.write_chats(Path(folder, "rows.jsonl"), count, SCALE)
            variables = os.environ | {"SWIFT_CACHE": f"{folder}/cache"}
            subprocess.run([sys.executable, __file__, path], env=variables, check=True, timeout=3600)
