"""Checks that each node can take part in a job. One rank per node does this, before anything is loaded."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from swift.config.errors import UsageError
from swift.llm.data.store.row_store import RowStore
from swift.llm.model.loading.source import ModelSource
from swift.llm.parallel.replicas import installed

_PACKAGES = (
    *("swift-lockstep", "torch", "transformers", "tokenizers", "peft", "deepspeed", "accelerate", "safetensors"),
    *("numpy", "bitsandbytes", "torchvision", "pillow"),
)


@dataclass(frozen=True)
class NodeRequirements:
    """These are plain paths, since a node that lacks the files could not even unpickle a `Job`."""

    source: ModelSource
    scratch: Path
    stores: tuple[Path, ...]
    start: Path | None


@dataclass(frozen=True)
class NodeReport:
    name: str
    packages: dict[str, str]
    problem: str | None
    mark: str  # The node has made this file in the scratch folder, to show that the folder is shared.


def inspect_node(name: str, needs: NodeRequirements) -> NodeReport:
    mark = f"seen-{uuid.uuid4().hex}"
    return NodeReport(name, _packages(), _problem(needs, mark), mark)


def judge_nodes(reports: Sequence[NodeReport], needs: NodeRequirements) -> None:
    """Raises with one line for each node that fails."""
    lines, drivers = [], _packages()
    for report in reports:
        name = report.name[0].upper() + report.name[1:]
        if problem := report.problem or (None if (needs.scratch / report.mark).exists() else _not_shared(needs)):
            lines.append(f"{name} {problem}.")
        if difference := _first_difference(report, drivers, reports):
            lines.append(f"{name} {difference}. Install the same versions.")
    if lines:
        more = [f"... and {len(lines) - 8} more."] if len(lines) > 8 else []
        raise UsageError("\n".join(lines[:8] + more))


def _first_difference(report: NodeReport, drivers: dict[str, str], reports: Sequence[NodeReport]) -> str | None:
    """A driver may well have the CPU build of the nodes' torch. Builds are compared among the nodes that match it."""
    for package, version in report.packages.items():
        release = drivers[package].partition("+")[0]
        if version.partition("+")[0] != release:
            return f"has {package} {version}, and the driver has {drivers[package]}"
        first = next(other for other in reports if other.packages[package].partition("+")[0] == release)
        if version != first.packages[package]:
            return f"has {package} {version}, and {first.name} has {first.packages[package]}"
    return None


def _packages() -> dict[str, str]:
    return {name: installed(name) for name in _PACKAGES}


def _problem(needs: NodeRequirements, mark: str) -> str | None:
    if not needs.scratch.is_dir():
        return _not_shared(needs)
    try:
        (needs.scratch / mark).touch()
    except OSError as error:
        return f"cannot write to {needs.scratch.parent}: {error.strerror}"
    try:
        for store in map(RowStore, needs.stores):
            for sequence in store[0].sequences + store[len(store) - 1].sequences:
                for media in sequence.attachment.media if sequence.attachment else ():
                    _open_all(map(Path, media.sources))
    except (OSError, ValueError) as error:
        return f"cannot read the prepared data: {error}"
    try:
        _open_all(path for path in needs.source.here().folder.iterdir() if path.suffix in (".json", ".safetensors"))
    except (OSError, UsageError) as error:
        return f"cannot read the model: {str(error).rstrip('.')}. Give every node a copy at the same path"
    try:
        _open_all(path for path in (needs.start.iterdir() if needs.start else ()) if path.is_file())
    except OSError as error:
        return f"cannot read the checkpoint: {error}"
    return None


def _open_all(paths: Iterable[Path]) -> None:
    for path in paths:
        path.open("rb").close()


def _not_shared(needs: NodeRequirements) -> str:
    return f"does not see the output folder {needs.scratch.parent}. Put --output_dir on a file system that all share"
