"""Host memory while ranks load a model of about 1 GB under ZeRO-3.

    scripts/loopback-only .venv/bin/python benchmarks/load_memory.py [RANKS]

It is the growth of the ranks' summed PSS, which counts a page that they share once.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers

from swift import TrainArguments
from swift.llm.model.loading.load import load_model
from swift.llm.model.loading.source import ModelSource
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.engines.deepspeed import DeepSpeedEngine
from swift.llm.parallel.settings import EngineSettings, OptimizerSettings
from swift.llm.train.planning.deepspeed_config import resolve_config
from swift.ray import RayHelper

HIDDEN = 1024


@RayHelper.worker(group="default")
class Loader:
    @RayHelper.function(group="default")
    def join(self, ranks: int) -> int:
        args = TrainArguments(model="m", dataset="d", torch_dtype="bfloat16", deepspeed="zero3")
        config = resolve_config(args, transformers.Qwen3Config(hidden_size=HIDDEN), on_gpu=False, rows_per_step=ranks)
        self.engine = DeepSpeedEngine(
            args.settings(OptimizerSettings),
            ParallelContext.join(ranks, False, True),
            torch.bfloat16,
            EngineSettings(deepspeed_config=config),
        )
        transformers.Qwen3ForCausalLM.register_for_auto_class  # noqa: B018 (its import is no part of loading)
        return os.getpid()

    @RayHelper.function(group="default")
    def load(self, folder: Path) -> None:
        self.model = load_model(ModelSource("m", folder), torch.bfloat16, None)


def used(pids: list[int]) -> tuple[int, int]:
    """Bytes in all, and those that are not a file's pages, which the kernel can drop."""
    rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text().split() for pid in filter(psutil.pid_exists, pids)]
    total, own = (sum(1024 * int(words[words.index(key) + 1]) for words in rollups) for key in ("Pss:", "Pss_Anon:"))
    return total, own


def main(ranks: int) -> None:
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 4096, "num_hidden_layers": 28, "vocab_size": 32_000}
    config = transformers.Qwen3Config(**sizes, num_attention_heads=8, num_key_value_heads=8)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        model.to_empty(device="cpu").save_pretrained(folder)
        size = Path(folder, "model.safetensors").stat().st_size
        RayHelper.initialize(nproc_per_node=ranks, use_cpu=True, private=True)
        pids = (loader := Loader()).join(ranks)
        samples, loading = [used(pids)], pool.submit(loader.load, Path(folder))
        while not loading.done():
            time.sleep(0.25)
            samples.append(used(pids))
        loading.result()
    total, own = ((max(column) - column[0]) / size for column in zip(*samples, strict=True))
    print(f"{size / 1e9:.2f} GB on {ranks} ranks: {own:.2f} copies, and {total:.2f} with the mapped file")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4)
