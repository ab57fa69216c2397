"""How a step's arguments are split among ranks, and how their results are joined."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Address = tuple[int, str]  # A method is its class's place in the MRO and its name, which alone finds overrides.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Dispatch = Literal["all", "slice"] | Callable[..., tuple[Any, Any]]
Execute = Literal["all", "first"]
Collect = Literal["none", "flatten", "first"] | Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Policy:
    """What `RayHelper.function` records about a method."""

    role: str
    dispatch: Dispatch = "all"
    execute: Execute = "all"
    collect: Collect = "none"

    def __post_init__(self) -> None:
        if not isinstance(self.role, str):
            raise TypeError(f"group must be one role's name, as in function(group='default'), not {self.role!r}")
        if not callable(self.dispatch) and self.dispatch not in ("all", "slice"):
            raise ValueError(f"dispatch must be 'all', 'slice' or a function, not {self.dispatch!r}")
        if self.execute not in ("all", "first"):
            raise ValueError(f"execute must be 'all' or 'first', not {self.execute!r}")
        if not callable(self.collect) and self.collect not in ("none", "flatten", "first"):
            raise ValueError(f"collect must be 'none', 'flatten', 'first' or a function, not {self.collect!r}")

    def split(self, size: int, arguments: Arguments) -> list[Arguments]:
        """Returns the arguments of each rank that runs, in rank order."""
        args, kwargs = arguments
        if self.execute == "first":
            return [arguments]
        if self.dispatch == "all":
            return [arguments] * size
        dispatch = self.dispatch if callable(self.dispatch) else _slice
        per_rank = (dispatch(size, rank, *args, **kwargs) for rank in range(size))
        return [(tuple(rank_args), dict(rank_kwargs)) for rank_args, rank_kwargs in per_rank]

    @property
    def first_result_only(self) -> bool:
        return "first" in (self.execute, self.collect)

    def join(self, results: list[Any]) -> Any:
        if self.first_result_only:
            return results[0]
        if callable(self.collect):
            return self.collect(results)
        if self.collect == "flatten":
            return [item for result in results for item in (result if isinstance(result, list | tuple) else [result])]
        return results


def _slice(size: int, rank: int, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    def part(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        each, extra = divmod(len(value), size)
        start, end = (index * each + min(index, extra) for index in (rank, rank + 1))
        return value[start:end]

    return tuple(map(part, args)), {name: part(value) for name, value in kwargs.items()}
