"""A step of `swift sft --use_ray` against the same loop under bare torchrun, on two CPU ranks, in turns.

scripts/loopback-only .venv/bin/python benchmarks/ray_cost.py [ROUNDS]
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import workload
from speed import OURS, step_times

from swift.llm.model.loading.source import find_model

STEPS = 9


def bare() -> None:
    from swift.cli.parser import parse
    from swift.config.train import TrainArguments
    from swift.llm.checkpoint.format import Start
    from swift.llm.tasks.sft import Sft
    from swift.llm.train.job import Placement
    from swift.llm.train.planning.plan import plan_job
    from swift.llm.train.trainer import Trainer

    args, rank = parse(TrainArguments, sys.argv[1:], command="sft", about=""), os.environ["RANK"]
    folder = Path(args.output_dir)
    job, _ = plan_job(args, Sft(), find_model(args.model), Start(), Placement(2, on_gpu=False), folder / rank)
    (trainer := Trainer(job, note=lambda _: None)).prepare()
    with (folder / ("logging.jsonl" if rank == "0" else "other.jsonl")).open("w", buffering=1) as log:
        trainer.train(
            STEPS, lambda step: print(json.dumps({"loss": step.loss, "train_speed(s/it)": step.seconds}), file=log)
        )


def main(rounds: int) -> None:
    torchrun = [OURS.with_name("torchrun"), "--master_addr=127.0.0.1", "--nproc_per_node=2", __file__]
    launchers = {"torchrun": torchrun, "--use_ray": [OURS, "sft", "--use_ray", "--nproc_per_node=2"]}
    with tempfile.TemporaryDirectory() as scratch:
        data = workload.write_chats(Path(scratch, "rows.jsonl"), 4 * STEPS, 0.1)
        flags = (
            f"--model {workload.SMOL_LM} --dataset {data} --max_steps {STEPS} --gradient_accumulation_steps 2 --use_cpu"
        )
        flags += " --logging_steps 1 --save_strategy no --add_version false"
        for index, (name, command) in enumerate(list(launchers.items()) * rounds):
            variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            _, lines = step_times([*command, *flags.split()], Path(scratch, str(index)), variables)
            print(
                f"{name}: {statistics.mean(line['train_speed(s/it)'] for line in lines[2:]):.3f} s a step", flush=True
            )


if __name__ == "__main__":
    bare() if "RANK" in os.environ else main(int(sys.argv[1]) if sys.argv[1:] else 2)
