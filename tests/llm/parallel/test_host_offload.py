import torch

from swift.llm.parallel.device_memory import HostOffload


def test_offloaded_tensors_free_their_storage_and_come_back_with_their_views():
    flat, offload = torch.arange(6.0), HostOffload("cpu")
    first, second = flat[:2], flat[2:].view(2, 2)

    offload.move_out([first, second, "no tensor"])
    freed = flat.untyped_storage().nbytes()
    offload.move_back()
    flat += 1

    assert (freed, first.tolist(), second.tolist()) == (0, [1, 2], [[3, 4], [5, 6]])
