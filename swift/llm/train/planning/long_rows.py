"""Settles --sequence_parallel_size before any weights load."""

from dataclasses import replace

from swift.llm.checkpoint.format import Checkpoint, TrainerState
from swift.llm.model.loading.source import ModelSource
from swift.llm.train.job import Placement


def with_split_rows(placement: Placement, size: int, source: ModelSource) -> Placement:
    placement = replace(placement, ranks_per_row=size)
    check_split(placement, source, with_media=False)
    return placement


def state_to_keep(resume: Checkpoint, placement: Placement) -> TrainerState:
    """Micro-batches that were sized for another split are sized anew, as they are for another number of ranks."""
    is_alike = resume.args.get("sequence_parallel_size", 1) == placement.ranks_per_row
    return resume.state if is_alike else replace(resume.state, ranks=0)


def check_split(placement: Placement, source: ModelSource, with_media: bool) -> None:
    if placement.ranks_per_row == 1:
        return
    # These are slow to import.
    from swift.llm.model.loading.load import empty_model
    from swift.llm.model.sequence_parallel.support import cannot_split, why_not_split

    if reason := why_not_split(model := empty_model(source), with_media):
        raise cannot_split(model, reason)
