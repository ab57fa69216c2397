"""What a file of `--external_plugins` imports to add a `--loss_scale`. The names and the weights are ms-swift's."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

__all__ = ["ConfigLossScale", "LossScale", "loss_scale_map"]

Pieces = tuple[list[str], list[float]]
Rules = Mapping[str, Sequence[float]]


class LossScale:
    def __init__(self, base_strategy: str = "default") -> None:
        self.base_strategy = base_strategy

    def get_loss_scale(self, context: str, **kwargs: Any) -> Pieces:
        """Cuts a trained text into pieces, and gives each a weight. For an answer, `query` is the message before it."""
        return [context], [1.0]


class ConfigLossScale(LossScale):
    """Weighs text by rules. A marker has two weights, its own and that of the text up to the next marker.

    A regular expression has one weight, that of its matches. All other text has a weight of 1.
    """

    loss_scale_config: str | None = None  # This is the path of a JSON file that holds the rules.
    rules: ClassVar[Rules] = {}

    def __init__(self, base_strategy: str = "default") -> None:
        super().__init__(base_strategy)
        path = self.loss_scale_config
        self.loss_scale_map: Rules = json.loads(Path(path).expanduser().read_bytes()) if path else self.rules
        for key, weights in self.loss_scale_map.items():
            if not isinstance(weights, list | tuple) or len(weights) not in (1, 2):
                raise ValueError(f"the rule {key!r} needs a list of one weight or two, and has {weights!r}")

    def get_loss_scale(self, context: str, **kwargs: Any) -> Pieces:
        rules = list(self.loss_scale_map.items())
        patterns = (re.escape(key) if len(own) == 2 else key for key, own in rules)
        any_rule = "|".join(f"(?P<rule{number}>{pattern})" for number, pattern in enumerate(patterns))
        pieces, weights, end, following = [], [], 0, 1.0
        for match in re.finditer(any_rule or "(?!)", context, re.DOTALL):
            _, own = rules[int(str(match.lastgroup).removeprefix("rule"))]
            pieces += [context[end : match.start()], match[0]]
            weights += [following, own[0]]
            end, following = match.end(), own[1] if len(own) == 2 else following
        return [*pieces, context[end:]], [*weights, following]


class HermesLossScale(ConfigLossScale):
    rules: ClassVar[Rules] = {"<tool_call>.+?</tool_call>": [2]}

    def get_loss_scale(self, context: str, **kwargs: Any) -> Pieces:
        # Each call that is never closed would be searched to the end of the text.
        before, closing, rest = context.rpartition("</tool_call>")
        pieces, weights = super().get_loss_scale(before + closing)
        return [*pieces, rest], [*weights, 1.0]


class REACTLossScale(ConfigLossScale):
    rules: ClassVar[Rules] = {
        **dict.fromkeys(("Action:", "Action Input:"), (2, 2)),
        **dict.fromkeys(("Thought:", "Final Answer:"), (1, 1)),
        "Observation:": (2, 0),
    }


class AlphaUmiLossScale(ConfigLossScale):
    rules: ClassVar[Rules] = {**REACTLossScale.rules, "Next:": (2, 2)}


class QwenLossScale(ConfigLossScale):
    rules: ClassVar[Rules] = {"✿FUNCTION✿:": (2, 2), "✿ARGS✿:": (2, 2), "✿RETURN✿:": (1, 1), "✿RESULT✿:": (2, 0)}


class AgentFlanLossScale(ConfigLossScale):
    rules: ClassVar[Rules] = {
        **dict.fromkeys(("Name:", "Action:", "ACTION:", "Tool:", "Command", "Arguments:"), (1, 3)),
        **dict.fromkeys(("action input", "ACTION_INPUT:", "Action Input:"), (1, 3)),
        **dict.fromkeys(("Thought:", "Final Answer:"), (1, 1)),
        "Observation:": (2, 0),
    }
    _questions = ("What is the tool you want to use", "What are the required parameter names", "What is the value of")

    def get_loss_scale(self, context: str, **kwargs: Any) -> Pieces:
        is_about_tools = any(question in (kwargs.get("query") or "") for question in self._questions)
        return ([context], [3.0]) if is_about_tools else super().get_loss_scale(context)


class IgnoreThinkPrefixLossScale(ConfigLossScale):
    rules: ClassVar[Rules] = {"^<think>\n?": [0]}


loss_scale_map: dict[str, Any] = {
    "base": LossScale,
    "hermes": HermesLossScale,
    "react": REACTLossScale,
    "alpha_umi": AlphaUmiLossScale,
    "qwen": QwenLossScale,
    "agentflan": AgentFlanLossScale,
    "ignore_think_prefix": IgnoreThinkPrefixLossScale,
}
"""A subclass of `LossScale`, or an instance of one."""
