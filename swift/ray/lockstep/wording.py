"""Short names for ranks, groups, collectives and places."""

import os
from collections.abc import Iterable, Sequence

from swift.ray.lockstep.snapshot import Collective, Frame, GroupId

_MOST_SPANS = 8
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32", "Byte": "uint8"}


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns 'rank 3' or 'ranks 0-2, 5', cut short where it would not fit a line."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    words = [f"{low}" if low == high else f"{low}{', ' if high == low + 1 else '-'}{high}" for low, high in spans]
    rest = f", ... ({len(ordered)} in all)" if len(words) > _MOST_SPANS else ""
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(words[:_MOST_SPANS])}{rest}"


def group_name(group: GroupId) -> str:
    return "the default group" if group.name == "0" else f"group {group.name[:12]}"


def dtype_name(dtype: str) -> str:
    return _DTYPES.get(dtype, dtype.lower())


def describe(op: Collective) -> str:
    """Returns a text such as 'all_reduce(float32[4, 8])'."""
    if not op.op:
        return "the group's first collective"
    peer = "" if op.peer is None else f" {'to' if op.op == 'send' else 'from'} rank {op.peer}"
    tensors = [f"{dtype_name(dtype)}{list(size)}" for dtype, size in zip(op.dtypes, op.sizes, strict=False)]
    shown = [*tensors[:2], "..."] if len(tensors) > 2 else tensors
    return f"{op.op.lstrip('_')}({', '.join(shown)}){peer}"


def frame_name(frame: Frame) -> str:
    """Returns 'train.py:41 in main'. A library's file keeps its package, since module.py alone says little."""
    _, found, within = frame.file.rpartition("-packages/")
    return f"{within if found else os.path.basename(frame.file)}:{frame.line} in {frame.function}"


def users_first(stack: Sequence[Frame]) -> list[Frame]:
    return sorted(stack, key=lambda frame: frame.library)


def place(stack: Sequence[Frame]) -> str:
    return frame_name(users_first(stack)[0]) if stack else ""
