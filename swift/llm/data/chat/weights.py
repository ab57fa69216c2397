"""Gives the trained spans of a text their weights, as the scales that `--loss_scale` names ask."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import FAILED_IN_PLUGIN, BadRowError
from swift.llm.data.chat.conversation import MAX_WEIGHT
from swift.llm.data.chat.spans import LabeledText
from swift.llm.data.chat.stops import StopTokens
from swift.llm.data.chat.turns import Span
from swift.llm.data.settings import DataSettings
from swift.loss_scale import LossScale, loss_scale_map
from swift.system.plugin_lines import accepts, defined_at, failure
from swift.system.plugins import registered_as, run_plugins

_CONTRACT = "Subclass LossScale, and override only get_loss_scale(self, context, **kwargs), as docs/plugins.md shows."


@dataclass(frozen=True)
class Weigher:
    """It pickles without its scales, since a worker must first run the plug-ins that define them."""

    settings: DataSettings

    def __reduce__(self) -> tuple[type["Weigher"], tuple[DataSettings]]:
        return Weigher, (self.settings,)

    @cached_property
    def scales(self) -> list[LossScale]:
        run_plugins(self.settings.external_plugins)
        return [_build(name, self.settings.loss_scope) for name in self.settings.loss_scale_names]

    def __call__(self, labeled: LabeledText, stops: StopTokens) -> LabeledText:
        spans = [piece for span in labeled.spans for piece in self._weigh(labeled.text, span, stops)]
        if self.settings.is_binary_loss_scale:
            spans = [span._replace(weight=1.0) if span.weight else span for span in spans]
        return replace(labeled, spans=tuple(spans))

    def _weigh(self, text: str, span: Span, stops: StopTokens) -> list[Span]:
        """A message's own weight wins. Each scale cuts the pieces of the one before, and their weights multiply."""
        if span.weight is not None or not self.scales:
            return [span]
        # As in ms-swift, a scale sees the stop token apart from the answer.
        end = span.start + len(stops.without(text[span.start : span.stop]).removesuffix(stops.end_of_text))
        pieces = [Span(span.start, end, 1.0, span.query), Span(end, span.stop, 1.0)]
        for scale in self.scales:
            pieces = [cut for piece in pieces if piece.start < piece.stop for cut in _cut(scale, text, piece)]
        return pieces


def _build(name: str, scope: str) -> LossScale:
    entry = registered_as(loss_scale_map, name, "--loss_scale")
    arguments = (scope,) if isinstance(entry, type) and accepts(entry, scope) else ()
    try:
        scale = entry(*arguments) if isinstance(entry, type) else entry
    except Exception as error:
        raise UsageError(f"--loss_scale {name} raised {failure(error)}.") from None
    if not isinstance(scale, LossScale):
        raise UsageError(f"--loss_scale {name} is no LossScale. {_CONTRACT}")
    if never_called := getattr(scale, "_inner_call", None) or (callable(scale) and scale):
        raise UsageError(f"--loss_scale {name} weighs whole chats ({defined_at(never_called)}). {_CONTRACT}")
    if not accepts(method := scale.get_loss_scale, "", query=None):
        raise UsageError(f"--loss_scale {name} takes other arguments ({defined_at(method)}). {_CONTRACT}")
    if (own := getattr(scale, "base_strategy", scope)) not in ("default", scope):
        raise UsageError(f"--loss_scale {name} sets base_strategy to {own}. Write --loss_scale {own}+{name}.")
    return scale


def _cut(scale: LossScale, text: str, span: Span) -> Iterator[Span]:
    context, start = text[span.start : span.stop], span.start
    try:
        result = scale.get_loss_scale(context, query=span.query)
    except Exception as error:
        raise BadRowError(f"{type(scale).__name__} raised {failure(error)}.", FAILED_IN_PLUGIN) from None
    if fault := _fault(result, context):
        raise BadRowError(f"get_loss_scale ({defined_at(scale.get_loss_scale)}) {fault}.", FAILED_IN_PLUGIN)
    assert span.weight is not None
    for piece, weight in zip(*result, strict=True):
        if piece:
            yield Span(start, start := start + len(piece), span.weight * float(weight), span.query)


def _fault(result: Any, context: str) -> str | None:
    try:
        pieces, weights = result
        if len(pieces) != len(weights):
            return f"returned {len(pieces)} pieces and {len(weights)} weights"
        if "".join(pieces) != context:
            return "returned pieces that do not add up to the text. Give a piece the weight 0 to leave it untrained"
        bad = [weight for weight in weights if not 0 <= weight <= MAX_WEIGHT]
    except (TypeError, ValueError):
        return f"returned {reprlib.repr(result)}, and not a list of texts and a list of numbers"
    return f"returned the weight {bad[0]}, which is not between 0 and {MAX_WEIGHT:,}" if bad else None
