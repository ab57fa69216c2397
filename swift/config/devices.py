"""Device groups: which devices run which roles. They are parsed, never evaluated."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from swift.config.errors import UsageError

Device = Literal["CPU", "GPU"]

DEFAULT_ROLE = "default"
EXAMPLE = '{"nproc_per_node": 2, "train": {"device": "GPU", "ranks": 2, "workers": ["default"]}}'
MAX_RANKS = 1 << 20  # This keeps a mistyped count from filling memory before the placement check can refuse it.
_GROUP_KEYS = ("device", "ranks", "workers")
_NUMBER = re.compile(r"[0-9]{1,18}")
_RANGE = re.compile(r"range\((?P<bare>[0-9,]+)\)|list\(range\((?P<listed>[0-9,]+)\)\)")


@dataclass(frozen=True)
class DeviceGroup:
    """Devices that run the same steps. For GPUs, `ranks` are indices counted across nodes."""

    name: str
    device: Device
    ranks: tuple[int, ...]
    workers: tuple[str, ...]

    @property
    def size(self) -> int:
        return len(self.ranks)


@dataclass(frozen=True)
class DeviceGroups:
    """All groups of a job. With `nproc_per_node`, GPU i is on the job's node i // nproc_per_node."""

    groups: tuple[DeviceGroup, ...]
    nproc_per_node: int | None = None

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(role for group in self.groups for role in group.workers)

    def group_of(self, role: str) -> DeviceGroup:
        for group in self.groups:
            if role in group.workers:
                return group
        known = ", ".join(map(repr, self.roles))
        raise _mistake(f"no group lists {role!r} under 'workers' (they list {known}). Add it to one group.")


def parse_device_groups(value: Mapping[str, Any] | str) -> DeviceGroups:
    """Read device groups from a mapping, or from its JSON or YAML text."""
    spec = _load(value) if isinstance(value, str) else value
    if not isinstance(spec, Mapping):
        raise _mistake(f"expected a mapping such as {EXAMPLE}, not {value!r}.")
    per_node = spec.get("nproc_per_node")
    groups: list[DeviceGroup] = []
    for name, entry in spec.items():
        if name != "nproc_per_node":
            groups.append(_parse_group(str(name), entry, groups))
    if not groups:
        raise _mistake(f"there is no group. Write one, as in {EXAMPLE}.")
    return DeviceGroups(tuple(groups), None if per_node is None else parse_count(per_node, "nproc_per_node"))


def parse_count(value: object, what: str) -> int:
    """Returns a positive number of ranks, given as an integer or as digits."""
    count = _whole_number(value)
    if count is None or not 1 <= count <= MAX_RANKS:
        raise UsageError(f"{what} must be a whole number from 1 to {MAX_RANKS}, not {value!r}.")
    return count


def _mistake(text: str) -> UsageError:
    return UsageError(f"device_groups: {text}")


def _load(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        import yaml  # It is imported late to keep start-up short.

        try:
            return yaml.safe_load(text)
        except yaml.YAMLError as error:
            reason = getattr(error, "problem", None) or "unreadable"
            raise _mistake(f"this is neither JSON nor YAML ({reason}). Write it like {EXAMPLE}.") from None


def _parse_group(name: str, entry: object, earlier: list[DeviceGroup]) -> DeviceGroup:
    if not isinstance(entry, Mapping):
        raise _mistake(f"group {name!r} must be a mapping with device, ranks and workers, not {entry!r}.")
    if unknown := [key for key in entry if key not in _GROUP_KEYS]:
        raise _mistake(f"group {name!r} has the unknown key {unknown[0]!r}. The keys are device, ranks and workers.")
    if missing := [key for key in _GROUP_KEYS if key not in entry]:
        raise _mistake(f"group {name!r} lacks {missing[0]!r}. Write it like {EXAMPLE}.")

    device = _parse_device(name, entry["device"])
    taken = {index: group.name for group in earlier if group.device == "GPU" for index in group.ranks}
    if _whole_number(entry["ranks"]) is not None:
        first = max(taken, default=-1) + 1 if device == "GPU" else 0
        ranks = tuple(range(first, first + parse_count(entry["ranks"], f"device_groups: ranks of {name!r}")))
    elif device == "CPU":
        raise _mistake(f"ranks of the CPU group {name!r} must be a count, not {entry['ranks']!r}.")
    else:
        ranks = _parse_indices(name, entry["ranks"])
        if shared := [index for index in ranks if index in taken]:
            raise _mistake(
                f"GPU {shared[0]} is in both {taken[shared[0]]!r} and {name!r}. "
                "To share devices, list both roles under one group's workers."
            )
    return DeviceGroup(name, device, ranks, _parse_workers(name, entry["workers"], earlier))


def _parse_device(name: str, value: object) -> Device:
    match str(value).strip().upper():
        case "CPU":
            return "CPU"
        case "GPU":
            return "GPU"
    raise _mistake(f"group {name!r} asks for the device {value!r}, which is not supported. Use GPU or CPU.")


def _parse_indices(name: str, value: object) -> tuple[int, ...]:
    items = _expand("".join(value.split())) if isinstance(value, str) else value
    if isinstance(items, list | tuple | range) and items[:1] and not items[MAX_RANKS:]:
        indices = tuple(index for item in items if (index := _whole_number(item)) is not None and index >= 0)
        if len(set(indices)) == len(items):
            return indices
    raise _mistake(
        f"ranks of {name!r} must be a count, a list of distinct GPU indices or list(range(a, b)), not {value!r}."
    )


def _expand(text: str) -> range | list[str] | None:
    if text.startswith("[") and text.endswith("]"):
        return text[1:-1].split(",")
    if found := _RANGE.fullmatch(text):
        try:
            return range(*map(int, (found["bare"] or found["listed"]).split(",")))
        except (TypeError, ValueError):
            return None
    return None


def _parse_workers(name: str, value: object, earlier: list[DeviceGroup]) -> tuple[str, ...]:
    roles = [value] if isinstance(value, str) else value
    if not isinstance(roles, list | tuple) or not roles or not all(isinstance(role, str) and role for role in roles):
        raise _mistake(f"workers of {name!r} must be a list of role names such as ['default'], not {value!r}.")
    for group in earlier:
        if shared := [role for role in roles if role in group.workers]:
            raise _mistake(f"the role {shared[0]!r} is in both {group.name!r} and {name!r}. Keep it in one.")
    return tuple(dict.fromkeys(roles))


def _whole_number(value: object) -> int | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        return int(value)
    return value if isinstance(value, int) and not isinstance(value, bool) else None
