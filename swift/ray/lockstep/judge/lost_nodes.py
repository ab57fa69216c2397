"""Gives verdicts on whole nodes. A node that is down or cut off shows only in its monitor's silence."""

from collections.abc import Sequence
from dataclasses import dataclass

from swift.ray import timeouts
from swift.ray.lockstep.snapshot import Diagnosis, GroupView, Kind
from swift.ray.lockstep.wording import name_ranks
from swift.ray.timeouts import GuardTimeouts

_ADVICE = "Check that machine, and the network between it and the others."


@dataclass(frozen=True)
class NodeSilence:
    name: str
    ranks: tuple[int, ...]
    silent_for: float
    lost: bool = False  # Ray says that its monitor is gone.


def blame_nodes(
    found: Diagnosis | None, view: GroupView, nodes: Sequence[NodeSilence], deadlines: GuardTimeouts
) -> Diagnosis | None:
    """`found` is the verdict on the ranks alone, which may have seen only secondary failures."""
    if found is None or found.kind == "stall":
        limit = min(timeouts.NODE_SILENT, 0.8 * deadlines.stall)
        if silent := [node for node in nodes if min(node.silent_for, view.since_work) >= limit]:
            seconds = min(node.silent_for for node in silent)
            what = f"gave no answer for {seconds:.0f} s in {view.step}, and nothing moves: down, or cut off."
            return _verdict("stall", silent, what, view)
        return found
    is_secondary = found.cause is not None and found.cause.secondary
    dead = set(found.suspects if found.kind == "rank_died" else ())
    silent = [node for node in nodes if node.lost or node.silent_for >= 0.8 * timeouts.FIND_CAUSE]
    if gone := [node for node in silent if is_secondary or dead & {*node.ranks}]:
        return _verdict("rank_died", gone, f"went away in {view.step}.", view)
    # Ray may lose a rank before it loses the rest of that node.
    unconfirmed = {rank for rank in found.suspects if (death := view.ranks[rank].death) and death.unconfirmed}
    in_doubt = any(node.silent_for and unconfirmed & {*node.ranks} for node in nodes)
    return None if in_doubt and view.since_failure < timeouts.FIND_CAUSE else found


def _verdict(kind: Kind, nodes: list[NodeSilence], what: str, view: GroupView) -> Diagnosis:
    ranks = tuple(rank for node in nodes for rank in node.ranks)
    names = " and ".join(node.name for node in nodes[:3])
    if len(nodes) > 3:
        names += f" and {len(nodes) - 3} more"
    summary = f"{names[0].upper()}{names[1:]}, with {name_ranks(ranks)}, {what}"
    return Diagnosis(kind, summary, ranks, view.ranks, advice=_ADVICE)
