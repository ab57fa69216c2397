"""A mistake: rank 0 alone gathers sharded weights, to count them. Run it with `swift run --nproc_per_node 3`."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
shard = torch.randn(1024)  # Each rank holds a part of the weights, as under ZeRO-3.
if dist.get_rank() == 0:
    parts = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, shard)  # A collective, which the other ranks never join.
    print("parameters:", sum(part.numel() for part in parts))
dist.all_reduce(torch.ones(1))  # The first training step.
