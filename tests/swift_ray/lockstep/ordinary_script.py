"""Uses what a script may expect of its process, and writes down what it found."""

import atexit
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

TORCH_CAME_FIRST = "torch" in sys.modules
RANK = os.environ["RANK"]


def square(number):
    return number * number


def main():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.map(square, [3])
    starts = ["fork", "spawn"] if RANK == "0" else ["fork"]
    loaders = [
        torch.utils.data.DataLoader([1, 2], None, num_workers=1, collate_fn=square, multiprocessing_context=start)
        for start in starts
    ]
    found = {
        "argv": sys.argv,
        "path": sys.path[0],
        "cwd": os.getcwd(),
        "main_thread": threading.current_thread() is threading.main_thread(),
        "environment": dict(os.environ),
        "torch_came_first": TORCH_CAME_FIRST,
        "timeout": dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds(),
        "results": [total.item(), spawned, list(loaders[0]), list(loaders[-1])],
        "pid": os.getpid(),
    }
    atexit.register(lambda: Path(f"found-{RANK}.json").write_text(json.dumps(found)))
    signal.signal(signal.SIGTERM, lambda *_: print("saving") or sys.exit(0))
    print("to stderr", file=sys.stderr)
    print("ready")
    time.sleep(600)  # here


if __name__ == "__main__":
    main()
