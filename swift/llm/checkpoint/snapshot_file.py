"""A rank's state in a file in host memory: a pickle of its structure, and then the bytes of each tensor.

Only the job that wrote such a file ever reads it. Tensors pass in chunks, so no second copy of the state is made.
"""

import io
import os
import pickle
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch

_CHUNK_BYTES = 64 * 2**20


class SnapshotContent:
    """`in_place` are tensors that a new process also has. All that is in `rest` is made anew when it is read."""

    def __init__(self, in_place: list[torch.Tensor], rest: Any) -> None:
        self._tensors, structure = list(in_place), io.BytesIO()
        pickle.dump(_layout(in_place), structure)
        _Pickler(structure, self._tensors).dump(rest)
        self._structure = structure.getvalue()
        self.size = len(self._structure) + sum(tensor.nbytes for tensor in self._tensors)

    def write(self, file: BinaryIO) -> None:
        file.write(self._structure)
        for tensor in self._tensors:
            for chunk in _chunks(tensor.detach().contiguous()):
                file.write(chunk.cpu().numpy().data)
        file.truncate()


def read_snapshot(file: BinaryIO, in_place: list[torch.Tensor], device: torch.device) -> Any:
    """Fills `in_place`, and returns the rest. Its tensors that were not in host memory go to `device`."""
    if pickle.load(file) != _layout(in_place):
        raise ValueError("The snapshot in host memory is of other weights than the restarted rank has.")
    tensors = list(in_place)
    rest = _Unpickler(file, tensors, device).load()
    for tensor in tensors:
        whole = tensor.detach().contiguous()
        for chunk in _chunks(whole):
            on_host = chunk if chunk.is_cpu else torch.empty_like(chunk, device="cpu")
            if file.readinto(on_host.numpy().data) != len(chunk):  # type: ignore[attr-defined]
                raise ValueError("The snapshot in host memory is cut short.")
            chunk.copy_(on_host)
        tensor.detach().copy_(whole)
    return rest


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO, tensors: list[torch.Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        self._tensors.append(value)
        # bitsandbytes' paged tensors claim to be on the CPU, and its kernels need them on the GPU.
        return tuple(value.shape), str(value.dtype), value.is_cpu and not getattr(value, "is_paged", False)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, tensors: list[torch.Tensor], device: torch.device) -> None:
        super().__init__(file)
        self._tensors, self._device = tensors, device

    def persistent_load(self, description: Any) -> torch.Tensor:
        shape, dtype, on_host = description
        kind = getattr(torch, dtype.removeprefix("torch."))
        self._tensors.append(torch.empty(shape, dtype=kind, device="cpu" if on_host else self._device))
        return self._tensors[-1]


def _layout(tensors: list[torch.Tensor]) -> list[tuple[int, str]]:
    return [(tensor.numel(), str(tensor.dtype)) for tensor in tensors]


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel():
        yield from tensor.view(-1).view(torch.uint8).split(_CHUNK_BYTES)
