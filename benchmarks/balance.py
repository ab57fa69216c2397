"""The slowest rank's FLOPs over the mean, in steps of 32 rows on each of 8 ranks.

.venv/bin/python benchmarks/balance.py
"""

import numpy as np
import torch
import workload
from transformers import AutoModelForCausalLM, Qwen3Config

from swift.llm.data.batching.step_plan import Capacity, RowOrder, assign_rows
from swift.llm.model.flops import flops_of

RANKS, STEPS = 8, 200

if __name__ == "__main__":
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**workload.QWEN3["1.7B"], num_key_value_heads=8))
    tokens, targets = workload.lengths(STEPS * RANKS * 32)
    costs = flops_of(model.requires_grad_(False)).of(tokens, targets)
    order, ratios = RowOrder(len(tokens), RANKS * 32, 42, "once"), {"balanced by FLOPs": [], "round robin": []}
    for rows in map(order.rows_of, range(1, STEPS + 1)):
        assigned = assign_rows(tokens[rows].tolist(), RANKS, Capacity(16384), costs[rows].tolist())
        ours = [costs[rows[np.concatenate(batches)]].sum() for batches in assigned]
        for name, loads in zip(ratios, (ours, costs[rows].reshape(-1, RANKS).sum(0)), strict=True):
            ratios[name].append(max(loads) / np.mean(loads))
    for name, values in ratios.items():
        print(f"{name}: {np.mean(values):.3f} on average, {max(values):.3f} at worst")
