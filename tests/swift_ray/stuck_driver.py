"""A job for the clean-up tests. Its ranks start children, say who they are, and then block in a collective."""

import json
import os
import signal
import subprocess
import sys
import time

import swift.ray
from swift.ray import RayHelper


@RayHelper.worker(group="default")
class Worker:
    @RayHelper.function("default")
    def work(self, block):
        import torch.distributed as dist

        dist.init_process_group()
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        swift.ray.send([os.getpid(), child.pid])
        if block and dist.get_rank() == 1:
            time.sleep(600)
        dist.barrier()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    RayHelper.initialize(nproc_per_node=2, use_cpu=True)
    RayHelper.attach(sys.argv[2], lambda _, pids: print(json.dumps(pids), flush=True))
    try:
        Worker().work(block=sys.argv[1] == "block")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.stdin.read()
