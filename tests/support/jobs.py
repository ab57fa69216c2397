"""Runs whole jobs through `sft_main`, in this process or on ranks that many tests share."""

import itertools
import json
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from swift import PretrainArguments, RLHFArguments, TrainArguments, pt_main, rlhf_main, sft_main
from swift.config.launch import LaunchFlags
from swift.pipelines.launch import launch
from swift.pipelines.train import driver
from swift.pipelines.train.worker import TrainWorker
from swift.ray import RayHelper, binding

ROWS_PER_STEP, STEPS, LEARNING_RATE = 6, 5, 2e-3


@dataclass
class Run:
    folder: Path
    result: dict

    def column(self, key):
        return [line[key] for line in self.result["log_history"] if key in line]

    @property
    def checkpoint(self):
        return Path(self.result["last_model_checkpoint"])

    @property
    def weights(self):
        (file,) = self.checkpoint.glob("*.safetensors")
        return load_file(file)


class Jobs:
    """Every job takes the same rows a step, in file order, however many ranks there are."""

    def __init__(self, model, data, scratch, ranks=None):
        self.scratch, self._ranks = scratch, ranks
        self.worker = ranks.worker if ranks else None
        self.defaults = {
            "model": model,
            "dataset": data,
            "gradient_accumulation_steps": ROWS_PER_STEP // (ranks.count if ranks else 1),
            "max_steps": STEPS,
            "learning_rate": LEARNING_RATE,
            "lora_dropout": 0,
            "logging_steps": 1,
            "dataset_shuffle": False,
            "train_dataloader_shuffle": False,
            "max_tokens_per_micro_batch": 300,
            "report_to": "none",
            "add_version": False,
            "use_cpu": True,
            "max_restarts": 0 if ranks else 3,  # Shared ranks cannot be replaced.
        }

    def run(self, task=None, pretrain=False, **flags):
        flags = self.defaults | {"output_dir": self.scratch.mktemp("run")} | flags
        if isinstance(flags.get("deepspeed"), dict):
            path = self.scratch.mktemp("deepspeed") / "config.json"
            path.write_text(json.dumps(flags["deepspeed"]))
            flags["deepspeed"] = path
        kind, main = (RLHFArguments, rlhf_main) if "rlhf_type" in flags else (TrainArguments, sft_main)
        kind, main = (PretrainArguments, pt_main) if pretrain else (kind, main)
        args = kind(**flags)
        with self._ranks.in_use() if self._ranks else nullcontext():
            return Run(Path(flags["output_dir"]), driver.run_training(args, task) if task else main(args))


class SharedRanks:
    """Ranks that run many jobs, since starting them costs more than a tiny job. Only this class patches the driver."""

    def __init__(self, count, worker_class=TrainWorker, stall_timeout=60):
        self.count = count
        with ExitStack() as stack:
            flags = LaunchFlags(nproc_per_node=count, use_cpu=True, stall_timeout=stall_timeout)
            self._launched = stack.enter_context(launch(flags))
            self.worker = worker_class()
            self._stack = stack.pop_all()
        # Between their jobs the ranks are hidden from RayHelper, so that a test can also train in this process.
        self._session, RayHelper._session, binding.provider = RayHelper._session, None, None

    @contextmanager
    def in_use(self):
        with (
            patch.object(RayHelper, "_session", self._session),
            patch.object(driver, "launch", lambda *_: nullcontext(self._launched)),
            patch.object(driver, "TrainWorker", lambda: self.worker),
        ):
            yield

    def close(self):
        RayHelper._session = self._session
        self._stack.close()


@contextmanager
def shared_ranks(count, model, data, scratch, worker_class=TrainWorker, stall_timeout=60):
    """Ranks of a test's own. Two ordinary ranks are cheaper to get from the `two_ranks` fixture."""
    with closing(SharedRanks(count, worker_class, stall_timeout)) as ranks:
        yield Jobs(model, data, scratch, ranks)


# With the default threshold a tiny model's tensors all stay whole, which hides every sharding fault.
ZERO3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": "auto"}}
ENGINES = {
    "ddp": {},
    "zero1": {"deepspeed": "zero1"},
    "zero2": {"deepspeed": "zero2"},
    "zero3": {"deepspeed": ZERO3},
    "zero2_offload": {"deepspeed": "zero2_offload"},
    "zero3_offload": {"deepspeed": "zero3_offload"},
    "fsdp": {"fsdp": "fsdp2"},
}


def cells(*matrix, quick):
    """The whole matrix is for `make test-full`; `make test` runs the `quick` cells."""
    return [pytest.param(*cell, marks=() if cell in quick else pytest.mark.full) for cell in itertools.product(*matrix)]


def assert_same_curves(run, lines):
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx([line[key] for line in lines], abs=1e-4), key


def assert_same_weights(first, second, tolerance=1e-4):
    torch.testing.assert_close(first.weights, second.weights, atol=tolerance, rtol=0)
