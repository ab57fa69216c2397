"""A rank's activation memory on one long row, whole and split over 4 ranks, on CPUs.

    scripts/loopback-only .venv/bin/python benchmarks/long_rows.py [TOKENS ...]

It is how far the fullest rank's peak resident memory rises in a forward and backward pass. The exit code is 1 if the
split row takes more than 0.35 of the whole one's, or if the memory per token grows with the length.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from swift.llm.data.batching.micro_batch import collate
from swift.llm.data.rows import Sequence
from swift.llm.model.gradient_checkpointing import enable_gradient_checkpointing
from swift.llm.model.objective import ForwardPath, Objective
from swift.llm.parallel.context import ParallelContext
from swift.llm.tasks.sft import Sft
from swift.ray import RayHelper
from swift.system.malloc_tuning import returning_freed_tensors

RANKS, MOST_SHARE, MOST_GROWTH = 4, 0.35, 1.1
# With fewer key heads than ranks, the keys are repeated, which is the harder case.
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 512, **HEADS}


def status_bytes(key: str) -> int:
    words = Path("/proc/self/status").read_text().split()
    return 1024 * int(words[words.index(key) + 1])


@RayHelper.worker(group="default")
class Meter:
    @RayHelper.function(group="default")
    def join(self) -> None:
        self.parallel = ParallelContext.join(RANKS, False, True, ranks_per_row=RANKS)

    @RayHelper.function(group="default", collect=max)
    def peak(self, tokens: int, splits: bool, checkpoints: bool = False, tiles: int = 1) -> int:
        if self.parallel.rank and not splits:
            return 0
        torch.manual_seed(0)
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SIZES, max_position_embeddings=tokens))
        objective = Objective(model, Sft(), row_group=self.parallel.row_group if splits else None).train()
        objective.take(ForwardPath(False, "fused", mlp_tiles=tiles))
        enable_gradient_checkpointing(model, objective.layers, len(objective.layers) * checkpoints)
        ids = np.random.default_rng(0).integers(SIZES["vocab_size"], size=tokens, dtype=np.int32)
        warm_up, batch = (collate([Sequence(ids[:n], np.arange(n) > 0)], padded=False) for n in (1024, tokens))
        with returning_freed_tensors():
            objective(warm_up)[0].backward()  # This allocates the gradients, and the libraries' own buffers.
            Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
            before = status_bytes("VmRSS:")
            objective(batch)[0].backward()
            return status_bytes("VmHWM:") - before


def main(lengths: list[int]) -> int:
    RayHelper.initialize(nproc_per_node=RANKS, use_cpu=True, private=True)
    meter, peaks = Meter(), []
    meter.join()
    print(f"| Tokens | N = 1, MiB | N = {RANKS}, MiB | Share |\n|---|---|---|---|")
    for tokens in lengths:
        whole, split = (meter.peak(tokens, splits) / 2**20 for splits in (False, True))
        print(f"| {tokens:,} | {whole:.0f} | {split:.0f} | {split / whole:.2f} |", flush=True)
        peaks.append((whole / tokens, split / tokens))
    tokens = lengths[len(lengths) // 2]
    checkpointed, tiled = (meter.peak(tokens, False, True, tiles) / 2**20 for tiles in (1, 8))
    print(f"\nN = 1, {tokens:,} tokens: {checkpointed:.0f} MiB with checkpointing, and {tiled:.0f} with tiled MLPs too")
    is_linear = all(last <= MOST_GROWTH * first for first, last in zip(peaks[0], peaks[-1], strict=True))
    return int(not is_linear or any(split > MOST_SHARE * whole for whole, split in peaks))


if __name__ == "__main__":
    sys.exit(main(sorted(map(int, sys.argv[1:])) or [4096, 8192, 16384, 32768]))
