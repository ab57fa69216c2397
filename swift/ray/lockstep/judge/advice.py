"""Says what to try after each kind of verdict."""

from swift.ray.lockstep.snapshot import GroupView, Kind

ADVICE: dict[Kind, str] = {
    "absent_rank": "Every rank must issue the same collectives.\n"
    "Look for one under `if rank == 0`, or for loops of unequal length.",
    "mismatch": "Make the ranks issue the same operations in the same order, with equal sizes and dtypes.\n"
    "Look for a branch or a shape that depends on the rank or on its data.",
    "deadlock": "Use the process groups in the same order on every rank.",
    "stall": "Look at what the lines above wait for.\n"
    "If the wait is healthy, call swift.ray.progress() during it, or raise the timeout.",
    "rank_error": "Fix the error above. The other ranks were stopped because of it.",
    "rank_died": "Read the end of that rank's log. A kill from outside most often means too little memory.",
}
_NIC = "Between nodes, set NCCL_SOCKET_IFNAME to a network interface over which all of them reach each other."


def stall_advice(view: GroupView) -> str:
    """Returns specific advice for the stalls that can be recognised, and otherwise an empty text."""
    running = [state for state in view.ranks if not state.finished]
    files = {frame.file for state in running for frame in state.stack}
    if any(file.endswith(("torch/utils/file_baton.py", "torch/utils/cpp_extension.py")) for file in files):
        return (
            "A rank waits for the lock on an extension's build, which a killed process may have left behind.\n"
            "If no build is running, delete `lock` in its folder (TORCH_EXTENSIONS_DIR, or ~/.cache/torch_extensions)."
        )
    if running and all(state.snapshot.waiting == "rendezvous" for state in running):
        return f"The ranks cannot meet. Check the address and port that they use, and that something serves it.\n{_NIC}"
    waits = {op and (op.group, op.seq) for op in (None if state.frozen else state.collective for state in running)}
    if len(waits) != 1 or (op := running[0].collective) is None or None in waits:
        return ""
    if not op.op:
        return f"NCCL cannot connect the ranks. Check the firewall, and read its log with NCCL_DEBUG=INFO.\n{_NIC}"
    advice = "All ranks issued the same collective, so check the link between them: network, firewall, drivers."
    return f"{advice}\n{_NIC}" if op.group.backend == "nccl" else advice
