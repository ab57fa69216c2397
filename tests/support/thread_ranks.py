"""Real gloo groups whose ranks are threads of this process, which start in milliseconds."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist


def _group(store, rank, size):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=30)
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, size, options))
    return group


def on_threads(size, function):
    """Returns what `function` gives for each rank's group."""
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        groups = list(pool.map(lambda rank: _group(store, rank, size), range(size)))
        return list(pool.map(function, groups))
