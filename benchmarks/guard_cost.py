"""The guard's cost on a ZeRO-3 run that is nearly all collectives: two CPU ranks, and 24 tiny layers.

    scripts/loopback-only .venv/bin/python benchmarks/guard_cost.py [ROUNDS]

It alternates torchrun and `swift run`. Step times are noisy, so it also reads the CPU time of the guard's parts.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

STEPS = 60
BIN = Path(sys.executable).parent


def cpu_seconds() -> Counter[str]:
    """Of this rank's probe, and of the processes around the ranks."""
    probes = [thread.ident for thread in threading.enumerate() if thread.name == "swift-probe"]
    spent = Counter({"probe": sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in probes)})
    for parent in psutil.Process().parents():
        if "swift.ray.controller.main" in " ".join(parent.cmdline()):
            spent["controller"] = sum(parent.cpu_times()[:2])
            for process in parent.children(recursive=True):
                if __file__ not in (words := process.cmdline()):
                    spent["monitor" if "Monitor" in "".join(words[:1]) else "ray"] += sum(process.cpu_times()[:2])
    return spent


def train() -> None:
    import deepspeed
    import torch

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # As `swift run` does.
    deepspeed.init_distributed("gloo")
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(24)))
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    zero |= {"stage3_prefetch_bucket_size": 0, "reduce_bucket_size": 5000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.01), config=config)[0]

    def step() -> float:
        began = time.perf_counter()
        engine.backward(engine(torch.ones(1, 64)).sum())
        engine.step()
        return time.perf_counter() - began

    count = torch.distributed.group.WORLD._get_sequence_number_for_group
    for _ in range(30):
        step()
    before, issued = cpu_seconds(), count()
    times = [step() for _ in range(STEPS)]
    shares = {part: seconds / sum(times) for part, seconds in (cpu_seconds() - before).items()}
    if torch.distributed.get_rank() == 0:
        result = {"step": statistics.mean(times), "collectives": (count() - issued) / STEPS, "shares": shares}
        Path("result.json").write_text(json.dumps(result))


def main(rounds: int) -> None:
    launchers = {"torchrun": ["torchrun", "--master_addr=127.0.0.1"], "swift run": ["swift", "run", "--use_cpu"]}
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    for name, (program, *flags) in list(launchers.items()) * rounds:
        with tempfile.TemporaryDirectory() as folder:
            command = [BIN / program, *flags, "--nproc_per_node=2", __file__]
            subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True, timeout=600)
            result = json.loads(Path(folder, "result.json").read_text())
        shares = "".join(f"; {part} {share:.2%} of a core" for part, share in result["shares"].items())
        print(
            f"{name}: {result['step'] * 1000:.1f} ms and {result['collectives']:.0f} collectives a step{shares}",
            flush=True,
        )


if __name__ == "__main__":
    train() if "RANK" in os.environ else main(int(sys.argv[1]) if sys.argv[1:] else 3)
