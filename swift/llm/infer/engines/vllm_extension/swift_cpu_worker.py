"""Methods for vLLM's CPU workers."""

from typing import Any


class HeadRefresh:
    def refresh_head(self: Any) -> None:
        """A head runs on a packed copy of its weight, which `reload_weights` leaves stale if that weight is tied."""
        for module in self.get_model().modules():
            if type(module).__name__ == "ParallelLMHead" and hasattr(module, "cpu_linear"):
                module.quant_method.process_weights_after_loading(module)
