"""What snapshots in host memory cost a two-rank job, at the interval that it chooses. More flags may follow.

.venv/bin/python benchmarks/snapshot_cost.py --tuner_type full --deepspeed zero3
"""

import re
import statistics
import sys
import tempfile
from pathlib import Path

import workload

from swift import sft_main

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        data = workload.write_chats(Path(scratch, "rows.jsonl"), 64, 0.1)
        flags = {"model": workload.SMOL_LM, "dataset": data, "output_dir": scratch, "add_version": False}
        flags |= {"nproc_per_node": 2, "max_steps": 40, "gradient_accumulation_steps": 1, "save_strategy": "no"}
        result = sft_main([*(f"--{name}={value}" for name, value in flags.items()), *sys.argv[1:]])
        log = Path(scratch, "logs/driver.log").read_text()
    costs = [float(seconds) for seconds in re.findall(r"The snapshot of step \d+ cost ([\d.]+) s", log)]
    if not costs:
        sys.exit("The job ended before its first snapshot was due. Raise --max_steps.")
    training = result["useful_seconds"]
    print(f"{len(costs)} snapshots in {training:.0f} s of training: median {statistics.median(costs):.3f} s")
    print(f"They cost {sum(costs) / training:.1%} of the training time.")
