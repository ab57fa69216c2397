"""Describes an engine's failure to the user."""

import re
from dataclasses import dataclass
from typing import Literal

from swift.config.errors import SwiftError

_PREFIX = re.compile(
    r"^(\([^()]*pid=\d+\) ?)?((ERROR|WARNING|INFO|CRITICAL) [\d-]+ [\d:]+ \[[^]]*\] ?)?(\[rank\d+\]: ?)?"
)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_ERROR = re.compile(r"[\w.]*(Error|Exception)\b(:.*)?$")
_MOST_ROWS, _MOST_LINES = 8, 12

FaultKind = Literal["engine_died", "stall", "wrong_weights"]


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    summary: str
    evidence: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    log: str = ""

    def __str__(self) -> str:
        lines = [f"{self.kind}: {self.summary}", *(f"  {line[:300]}" for line in self.evidence)]
        if self.rows:
            more = f" and {len(self.rows) - _MOST_ROWS} more" if len(self.rows) > _MOST_ROWS else ""
            lines.append(f"In flight: {', '.join(self.rows[:_MOST_ROWS])}{more}.")
        if self.log:
            lines.append(f"Its log is {self.log}")
        return "\n".join(lines)


class EngineError(SwiftError):
    def __init__(self, fault: Fault, verdict: str) -> None:
        super().__init__(f"{fault}\n{verdict}")
        self.fault, self.exit_code = fault, 1 if fault.kind == "engine_died" else 3


def root_error(log: str) -> list[str]:
    """Returns the end of the first traceback, since later ones only report a lost worker, or else the last lines."""
    lines = [line for line in _COLOURS.sub("", log).splitlines() if "WARNING" not in line[:60]]
    lines = [text for line in lines if (text := _PREFIX.sub("", line).rstrip()).strip(" ^~")]
    start = next((index for index, line in enumerate(lines) if line.startswith("Traceback (most")), None)
    if start is not None:
        for index in range(start, len(lines)):
            if _ERROR.match(lines[index]):
                # pydantic and CUDA explain on the lines after.
                after = [line for line in lines[index + 1 : index + 3] if line.startswith(("  Value error", "CUDA"))]
                return lines[max(start, index - 4) : index + 1] + after
    return lines[-_MOST_LINES:]
