"""The failure report: the verdict, the ranks grouped by where they are, and what to try, on one screen."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swift.ray.lockstep.compare import holding_up
from swift.ray.lockstep.snapshot import Diagnosis, Kind, RankState, Scene
from swift.ray.lockstep.wording import describe, dtype_name, frame_name, name_ranks, place, users_first
from swift.ray.timeouts import Deadlines

_MOST_PLACES = 4
_MOST_EVIDENCE = 5
_MOST_TRACEBACK = 18
_WIDEST = 300

_ADVICE: dict[Kind, str] = {
    "absent_rank": "Every rank must issue the same collectives. Look for one under `if rank == 0`, or for loops of "
    "unequal length.\nTo use one rank's result, run the step everywhere with collect='first'.",
    "mismatch": "Make the ranks issue the same operations in the same order, with equal sizes and dtypes.\n"
    "Look for a branch or a shape that depends on the rank or on its data.",
    "deadlock": "Use the process groups in the same order on every rank.",
    "stall": "Look at what the lines above wait for; if all ranks are in one collective, check the network.\n"
    "If the wait is healthy, call swift.ray.progress() during it, or raise the timeout.",
    "rank_error": "Mend the error above. The other ranks were stopped because of it.",
    "rank_died": "Read the end of that rank's log. A kill from outside most often means too little memory.",
}


def render(diagnosis: Diagnosis) -> str:
    cause = diagnosis.cause
    if cause is not None and cause.exit_code is not None:
        return f"{cause.summary} (on {name_ranks(diagnosis.suspects)})"
    lines = [f"{diagnosis.kind}: {diagnosis.summary.splitlines()[0]}"]
    lines += [f"  {line}" for line in _shorten(diagnosis.evidence, _MOST_EVIDENCE, keep_first=_MOST_EVIDENCE - 2)]
    if cause is not None:
        lines += ["", *_shorten(cause.traceback.splitlines(), _MOST_TRACEBACK, keep_first=5)]
    lines += ["", *_whereabouts(diagnosis.ranks, diagnosis.suspects, depth=1 if cause else 3), ""]
    lines += f"What to try: {_ADVICE[diagnosis.kind]}".splitlines()
    return "\n".join(line if len(line) <= _WIDEST else f"{line[:_WIDEST]}..." for line in lines)


def warning(scene: Scene, deadlines: Deadlines) -> str:
    if working := [state.rank for state in scene.ranks if state.working and not state.finished]:
        headline = (
            f"{scene.step} has waited {scene.since_move:.0f} s for {name_ranks(working)}, slow but working. "
            f"The limit without progress is {deadlines.busy:g} s (--ddp_timeout)."
        )
    else:
        headline = (
            f"Nothing has moved in {scene.step} for {scene.since_move:.0f} s. "
            f"The limit is {deadlines.stall:g} s (--stall_timeout)."
        )
    return "\n".join([headline, *_whereabouts(scene.ranks, working or holding_up(scene), depth=2)])


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    document = {
        "kind": diagnosis.kind,
        "summary": diagnosis.summary,
        "suspects": sorted(diagnosis.suspects),
        "ranks": [rank_as_json(state) for state in diagnosis.ranks],
        "evidence": list(diagnosis.evidence),
    }
    return document | ({"traceback": diagnosis.cause.traceback} if diagnosis.cause else {})


def rank_as_json(state: RankState) -> dict[str, Any]:
    op = state.collective
    return {
        "rank": state.rank,
        "host": state.host,
        "pid": state.pid,
        "step": state.snapshot.step,
        "note": state.snapshot.note,
        "state": _condition(state),
        "collective": op
        and {
            "op": op.op,
            "group": op.group.name,
            "backend": op.group.backend,
            "seq": op.seq,
            "sizes": [list(size) for size in op.sizes],
            "dtypes": [dtype_name(dtype) for dtype in op.dtypes],
        },
        "stack": [frame_name(frame) for frame in users_first(state.stack)],
    }


def write_failure(diagnosis: Diagnosis, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / "failure.json.tmp"
    draft.write_text(json.dumps(as_json(diagnosis), indent=2) + "\n")
    draft.replace(folder / "failure.json")


def _whereabouts(ranks: Sequence[RankState], suspects: Sequence[int], depth: int) -> list[str]:
    blamed = set(suspects)
    alike: defaultdict[tuple[bool, str, str], list[RankState]] = defaultdict(list)
    for state in ranks:
        alike[state.rank not in blamed, _condition(state), place(state.stack)].append(state)
    parties = sorted(alike.items(), key=lambda item: (item[0][0], -len(item[1])))
    several_hosts = len({state.host for state in ranks}) > 1

    lines = []
    for (innocent, condition, _), states in parties[:_MOST_PLACES]:
        first = states[0]
        who = name_ranks(state.rank for state in states)
        if several_hosts and len({state.host for state in states}) == 1:
            who += f" on {first.host}"
        doing = "" if first.finished else ", ".join(filter(None, [first.snapshot.step, first.snapshot.note]))
        lines.append(f"  {who}{'' if innocent else ' (suspect)'}: {condition}{f' [{doing}]' if doing else ''}")
        frames = [frame for frame in first.stack if not frame.library][:depth]
        if first.stack and first.stack[0].library and (depth > 1 or not frames):
            frames = [*frames[: depth - 1], first.stack[0]]
        lines += [f"      {frame_name(frame)}" for frame in frames]
    if rest := parties[_MOST_PLACES:]:
        lines.append(f"  {name_ranks(state.rank for _, states in rest for state in states)}: elsewhere")
    return lines


def _condition(state: RankState) -> str:
    if state.snapshot.raised:
        return "lost a peer" if state.snapshot.raised.victim else "raised"
    if state.death:
        return "aborted by gloo" if state.death.oversized else "died"
    if state.frozen:
        return state.frozen
    if op := state.collective:
        return f"{'finished, having issued' if state.finished else 'waiting in'} {describe(op)}"
    if state.finished:
        return "finished"
    if state.snapshot.waiting:
        return f"waiting in a {state.snapshot.waiting}"
    return "working" if state.working else "not in a collective"


def _shorten(lines: Sequence[str], most: int, keep_first: int) -> list[str]:
    if len(lines) <= most:
        return list(lines)
    keep_last = most - keep_first - 1
    return [*lines[:keep_first], f"  ... {len(lines) - most + 1} more lines in failure.json", *lines[-keep_last:]]
