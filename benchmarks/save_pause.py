"""How long training pauses for a checkpoint, against waiting until it is committed. Full fine-tuning, one process.

.venv/bin/python benchmarks/save_pause.py
"""

import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import workload

from swift import TrainArguments, sft_main
from swift.pipelines.train.attempt import Attempt


def pauses(blocking: bool) -> list[float]:
    seconds, save = [], Attempt._save

    def timed(attempt: Attempt, worker, step: int) -> int:
        began = time.monotonic()
        save(attempt, worker, step)
        if blocking:
            worker.finish_saving()
        seconds.append(time.monotonic() - began)
        return step

    with tempfile.TemporaryDirectory(dir=".") as scratch, patch.object(Attempt, "_save", timed):
        data = workload.write_chats(Path(scratch, "rows.jsonl"), 64, 0.1)
        flags = {"max_steps": 12, "gradient_accumulation_steps": 4, "save_steps": 4, "save_total_limit": 1}
        sft_main(TrainArguments(model=workload.SMOL_LM, dataset=data, tuner_type="full", output_dir=scratch, **flags))
    return seconds


if __name__ == "__main__":
    results = {"In the background": pauses(blocking=False), "Blocking": pauses(blocking=True)}
    for name, seconds in results.items():
        print(f"{name}: median {statistics.median(seconds):.2f} s of {[round(one, 2) for one in seconds]}")
