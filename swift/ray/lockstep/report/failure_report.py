"""Writes the failure report: the verdict, the ranks grouped by where they are, and what to try, on one screen."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swift.ray.lockstep.judge.advice import ADVICE
from swift.ray.lockstep.judge.compare import holding_up
from swift.ray.lockstep.snapshot import Diagnosis, Frame, GroupView, RankState
from swift.ray.lockstep.wording import describe, dtype_name, frame_name, name_ranks, place, users_first
from swift.ray.timeouts import GuardTimeouts
from swift.system.files import write_json

_MOST_PLACES = 4
_MOST_HELPERS = 2
_MOST_EVIDENCE = 5
_MOST_TRACEBACK = 18
_WIDEST = 300


def render(diagnosis: Diagnosis) -> str:
    cause = diagnosis.cause
    role = f" in role {diagnosis.role!r}" if diagnosis.names_role else ""
    if cause is not None and cause.exit_code is not None:
        return f"{cause.summary} (on {name_ranks(diagnosis.suspects)}{role})"
    lines = [f"{diagnosis.kind}{role}: {diagnosis.summary.splitlines()[0]}"]
    lines += [f"  {line}" for line in _shorten(diagnosis.evidence, _MOST_EVIDENCE, keep_first=_MOST_EVIDENCE - 2)]
    if cause is not None:
        lines += ["", *_shorten(cause.traceback.splitlines(), _MOST_TRACEBACK, keep_first=5)]
    lines += ["", *_rank_lines(diagnosis.ranks, diagnosis.suspects, depth=1 if cause else 3), ""]
    lines += f"What to try: {diagnosis.advice or ADVICE[diagnosis.kind]}".splitlines()
    return "\n".join(line if len(line) <= _WIDEST else f"{line[:_WIDEST]}..." for line in lines)


def warning(view: GroupView, deadlines: GuardTimeouts) -> str:
    if working := [state.rank for state in view.ranks if state.working and not state.finished]:
        headline = f"{view.step} has waited {view.since_move:.0f} s for {name_ranks(working)}, slow but working. "
        headline += f"The limit without progress is {deadlines.busy:g} s (--ddp_timeout)."
    else:
        headline = f"Nothing has moved in {view.step} for {view.since_move:.0f} s. "
        headline += f"The limit is {deadlines.stall:g} s (--stall_timeout)."
    return "\n".join([headline, *_rank_lines(view.ranks, working or holding_up(view), depth=2)])


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    document: dict[str, Any] = {
        "kind": diagnosis.kind,
        "summary": diagnosis.summary,
        "suspects": sorted(diagnosis.suspects),
        "ranks": [rank_as_json(state) for state in diagnosis.ranks],
        "evidence": list(diagnosis.evidence),
    }
    if diagnosis.names_role:
        document["role"] = diagnosis.role
    return document | ({"traceback": diagnosis.cause.traceback} if diagnosis.cause else {})


def rank_as_json(state: RankState) -> dict[str, Any]:
    op = state.operation
    return {
        "rank": state.rank,
        "host": state.host,
        "pid": state.pid,
        "step": state.snapshot.step,
        "note": ", ".join(filter(None, [state.snapshot.note, *(helper.note for helper in state.helpers)])),
        "collectives": state.snapshot.collectives,
        "state": _condition(state),
        "collective": op
        and {
            "op": op.op,
            "group": op.group.name,
            "backend": op.group.backend,
            "seq": op.seq,
            "sizes": [list(size) for size in op.sizes],
            "dtypes": [dtype_name(dtype) for dtype in op.dtypes],
            "issued_at": [frame_name(frame) for frame in users_first(op.stack)],
        },
        "stack": [frame_name(frame) for frame in users_first(state.stack)],
        "helpers": [
            {"name": helper.name, "note": helper.note, "stack": [frame_name(f) for f in users_first(helper.stack)]}
            for helper in state.helpers
        ],
    }


def write_failure(diagnosis: Diagnosis, folder: Path) -> None:
    write_json(folder / "failure.json", as_json(diagnosis))


def _rank_lines(ranks: Sequence[RankState], suspects: Sequence[int], depth: int) -> list[str]:
    blamed = set(suspects)
    alike: defaultdict[tuple[bool, str, str, str], list[RankState]] = defaultdict(list)
    for state in ranks:
        alike[state.rank not in blamed, _condition(state), place(state.stack), _issued_at(state)].append(state)
    rank_sets = sorted(alike.items(), key=lambda item: (item[0][0], -len(item[1])))
    several_hosts = len({state.host for state in ranks}) > 1

    lines = []
    for (is_cleared, condition, _, issued_at), states in rank_sets[:_MOST_PLACES]:
        first = states[0]
        who = name_ranks(state.rank for state in states)
        if several_hosts and len({state.host for state in states}) == 1:
            who += f" on {first.host}"
        step = "" if first.snapshot.step.endswith(".py") else first.snapshot.step  # A script's name is in its frames.
        doing = "" if first.finished else ", ".join(filter(None, [step, first.snapshot.note]))
        lines.append(f"  {who}{'' if is_cleared else ' (suspect)'}: {condition}{f' [{doing}]' if doing else ''}")
        lines += [f"      {frame_name(frame)}" for frame in _relevant_frames(first.stack, depth)]
        if issued_at:
            lines.append(f"      issued at {issued_at}")
        for helper in () if first.finished or (is_cleared and suspects) else first.helpers[:_MOST_HELPERS]:
            lines.append(f"      {helper.name}{f' [{helper.note}]' if helper.note else ''}: {place(helper.stack)}")
    if rest := rank_sets[_MOST_PLACES:]:
        lines.append(f"  {name_ranks(state.rank for _, states in rest for state in states)}: elsewhere")
    return lines


def _relevant_frames(stack: Sequence[Frame], depth: int) -> list[Frame]:
    """Returns the user's innermost frames, and the library's frame that they ended up in."""
    frames = [frame for frame in stack if not frame.library][:depth]
    if stack and stack[0].library and (depth > 1 or not frames):
        return [*frames, stack[0]]
    return frames


def _issued_at(state: RankState) -> str:
    """Returns the lines that issued a rank's operation, if the rank has gone on from there."""
    if (op := state.operation) is None or not op.stack:
        return ""
    issuing, current = ([frame for frame in stack if not frame.library] for stack in (op.stack, state.stack))
    return "" if issuing and issuing == current else ", from ".join(map(frame_name, issuing[:3] or op.stack[:1]))


def _condition(state: RankState) -> str:
    if error := state.snapshot.raised:
        what = "timed out" if error.timed_out else "lost a peer" if error.secondary else "raised"
        if error.secondary and (op := state.collective):
            return f"{what} in {describe(op)}"
        return f"{what} in a {error.waiting}" if error.secondary and error.waiting else what
    if state.death:
        return "aborted by gloo" if state.death.oversized else "died"
    if state.frozen:
        return state.frozen
    if op := state.operation:
        return f"{'finished, having issued' if state.finished else 'waiting in'} {describe(op)}"
    if state.finished:
        return "finished"
    if state.snapshot.left and not state.working:
        return "left the process group"
    if state.snapshot.waiting == "handle":
        return "waiting for an asynchronous operation"
    if state.snapshot.waiting:
        return f"waiting in a {state.snapshot.waiting}"
    return "working" if state.working else "not in a collective"


def _shorten(lines: Sequence[str], most: int, keep_first: int) -> list[str]:
    if len(lines) <= most:
        return list(lines)
    keep_last = most - keep_first - 1
    return [*lines[:keep_first], f"  ... {len(lines) - most + 1} more lines in failure.json", *lines[-keep_last:]]
