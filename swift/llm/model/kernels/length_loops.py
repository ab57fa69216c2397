"""Finds modules that loop in Python over a row's length, for which the compiler would build a graph at each length."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch.nn import Module
from torch.overrides import TorchFunctionMode

# A longer row may add a few calls without any loop, for example to build a sliding window's mask.
_CALLS_OF_A_LOOP = 8
_Run = Callable[[], object]


class _CallCounter(TorchFunctionMode):
    """Counts each call of torch for the innermost module that is running."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[Module] = []
        self.calls: Counter[Module] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.update(self.running[-1:])
        return func(*args, **(kwargs or {}))

    def enter(self, module: Module, *_: Any) -> None:
        self.running.append(module)

    def leave(self, *_: Any) -> None:
        self.running.pop()


def looping_modules(layers: Iterable[Module], short_pass: _Run, long_pass: _Run) -> list[Module]:
    """The modules of the layers that call torch more often in the long pass than in the short one."""
    modules = list(dict.fromkeys(module for layer in layers for module in layer.modules()))
    short, long = (_count(modules, run) for run in (short_pass, long_pass))
    return [module for module in modules if short[module] and long[module] - short[module] >= _CALLS_OF_A_LOOP]


def _count(modules: list[Module], run: _Run) -> Counter[Module]:
    with ExitStack() as stack, (counter := _CallCounter()):
        for module in modules:
            # These hooks lie inside the engines' own, whose calls are not the module's.
            stack.enter_context(module.register_forward_pre_hook(counter.enter))
            stack.enter_context(module.register_forward_hook(counter.leave, prepend=True))
        run()
    return counter.calls
