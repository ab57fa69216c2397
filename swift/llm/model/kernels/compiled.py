"""torch.compile whose failures never abort a forward or backward pass.

A rank that left a pass would leave the others inside a collective. So a failure is recorded, and the pass is finished
with uncompiled code that issues the same collectives.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from swift.llm.model.kernels.failures import Failures, is_out_of_memory


class Compiled:
    """Stands in for a function. It catches the failures that come before a graph is handed to inductor."""

    def __init__(self, function: Callable[..., Any], compiler: "Compiler") -> None:
        self._function, self._compiler = function, compiler
        self._compiled: Callable[..., Any] | None = None
        self._recompute_compiled = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        failures = self._compiler.failures
        # Gradient checkpointing needs a recomputed layer to save the same tensors as it did in the forward pass.
        recomputing = ModuleTracker().is_bw
        if not recomputing:
            self._recompute_compiled = "compile" not in failures
        if self._recompute_compiled:
            try:
                self._compiled = self._compiled or torch.compile(self._function, dynamic=True, backend=self._compiler)
                return self._compiled(*args, **kwargs)
            except Exception as error:  # The compiler's errors share no base class.
                of_tracing = isinstance(error, torch._dynamo.exc.TorchDynamoException)
                # Checkpointing ends a recomputation early with an exception of its own.
                if is_out_of_memory(error) or (recomputing and not of_tracing):
                    raise
                failures.record("compile", error)
                # Graphs that ran before tracing failed have saved tensors, so the recomputation repeats them.
                self._recompute_compiled = of_tracing
        return self._function(*args, **kwargs)


class Compiler:
    """Inductor as a backend. A forward or backward graph that fails to build or to run is run operator by operator."""

    def __init__(self, failures: Failures) -> None:
        self.failures = failures

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        from torch._functorch import config
        from torch._inductor.compile_fx import compile_fx

        # That cache would hand back graphs without their fallback, and a graph that fails must leave its inputs whole.
        # Inductor's own cache of generated code stays in use.
        with config.patch(enable_autograd_cache=False, donated_buffer=False):
            return compile_fx(graph, inputs, inner_compile=self._build)

    def _build(self, graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.fx_passes.post_grad import view_to_reshape

        plain = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))  # Inductor rewrites the graph that it is given.
        view_to_reshape(plain)  # A compiled forward graph may have saved tensors with other strides.
        plain.recompile()
        built = None
        if "compile" not in self.failures:
            try:
                built = compile_fx_inner(graph, *args, **kwargs)
            except Exception as error:
                self.failures.record("compile", error)
        run: Any = partial(self._run, built, plain)
        run._boxed_call = True  # This tells torch that the inputs are passed as one list.
        return run

    def _run(self, built: Callable[[list[Any]], Any] | None, plain: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        if built is not None:
            try:
                return built(list(inputs))  # It empties the list that it is given.
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.failures.record("compile", error)
        return plain(*inputs)
