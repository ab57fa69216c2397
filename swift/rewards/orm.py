"""Reward functions. Each is called with a group's completions, and with each column of their row as a list."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

Texts = Sequence[str]
Ids = Sequence[Sequence[int]]


class ORM:
    """A subclass's `__call__(completions, **columns)` returns a number for each completion, or None to leave it out."""

    def __init__(self, args: Any = None, **_: object) -> None:
        self.args = args


class AsyncORM(ORM):
    """Its `__call__` is a coroutine function, and the calls for many groups run at once."""


class MathAccuracy(ORM):
    """1 for an answer that math-verify finds equal to `solution`. It is read from <answer>, \\boxed or other LaTeX."""

    def __init__(self, args: Any = None) -> None:
        super().__init__(args)
        import math_verify  # It is slow to import.

        self._math = math_verify

    def __call__(self, completions: Texts, solution: Sequence[Any], **_: object) -> list[float]:
        return [float(self._is_right(text, str(right))) for text, right in zip(completions, solution, strict=True)]

    def _is_right(self, text: str, solution: str) -> bool:
        verifier, tagged = self._math, _in_answer_tags(text)
        expected = verifier.parse(_in_answer_tags(solution) or solution, extraction_mode="first_match")
        # Outside the tags, a number that merely occurs in the text is no answer.
        marked = verifier.LatexExtractionConfig(boxed_match_priority=0, try_extract_without_anchor=False)
        options = {} if tagged else {"extraction_config": [marked]}
        return bool(
            expected
            and verifier.verify(expected, verifier.parse(tagged or text, extraction_mode="first_match", **options))
        )


class MathORM(MathAccuracy):
    """The same for the part after "# Answer", where a bare expression counts too."""

    def _is_right(self, text: str, solution: str) -> bool:
        expected, given = (self._math.parse(one.rpartition("# Answer")[2]) for one in (solution, text))
        return bool(expected and self._math.verify(expected, given))


class Format(ORM):
    """1 for a <think> block that is followed by an <answer> block, with nothing around them."""

    def __call__(self, completions: Texts, **_: object) -> list[float]:
        return [float(_follows_thought(text, "<answer>") and text.endswith("</answer>")) for text in completions]


class ReActFormat(ORM):
    """1 for a <think> block that is followed by an action and its input."""

    def __call__(self, completions: Texts, **_: object) -> list[float]:
        return [float(_follows_thought(text.rpartition("Action Input:")[0], "Action:")) for text in completions]


class ReactORM(ORM):
    """1 for the action of `solution`, with the same JSON as its input."""

    def __call__(self, completions: Texts, solution: Texts, **_: object) -> list[float]:
        calls = zip(map(_action, completions), map(_action, solution), strict=True)
        return [float(given is not None and given == expected) for given, expected in calls]


class CosineReward(ORM):
    """Favours short right answers and long wrong ones (arXiv 2502.03373)."""

    def __init__(self, args: Any, accuracy_orm: Any = None) -> None:
        super().__init__(args)
        self.accuracy_orm = accuracy_orm or MathAccuracy()

    def __call__(self, completions: Texts, solution: Texts, response_token_ids: Ids, **columns: Any) -> list[float]:
        rewards, longest = [], self.args.cosine_max_len or self.args.max_completion_length
        for accuracy, ids in zip(self.accuracy_orm(completions, solution, **columns), response_token_ids, strict=True):
            kind = "correct" if accuracy >= 1 else "wrong"
            short, long = (getattr(self.args, f"cosine_{end}_len_value_{kind}") for end in ("min", "max"))
            rewards.append(short + (long - short) * math.sin(math.pi / 2 * len(ids) / longest) ** 2)
        return rewards


class RepetitionPenalty(ORM):
    """Grows with the share of word n-grams that are repeats."""

    def __call__(self, completions: Texts, **_: object) -> list[float]:
        rewards, size = [], self.args.repetition_n_grams
        for words in (text.lower().split() for text in completions):
            grams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
            rewards.append((1 - len({*grams}) / len(grams)) * self.args.repetition_max_penalty if grams else 0.0)
        return rewards


class SoftOverlong(ORM):
    """Falls from 0 to -1 over the last tokens before the limit (arXiv 2503.14476)."""

    def __call__(self, completions: Texts, response_token_ids: Ids, **_: object) -> list[float]:
        limit, span = self.args.soft_max_length or self.args.max_completion_length, self.args.soft_cache_length
        return [min(0.0, (limit - span - len(ids)) / span) for ids in response_token_ids]


def _in_answer_tags(text: str) -> str:
    inside, end, _ = text.partition("<answer>")[2].partition("</answer>")
    return inside.strip() if end else ""


def _follows_thought(text: str, opening: str) -> bool:
    return text.startswith("<think>") and bool(re.search(rf"</think>\s*{opening}", text))


def _action(text: str) -> tuple[str, object] | None:
    before, mark, arguments = text.partition("Observation:")[0].rpartition("Action Input:")
    _, has_action, name = (before if mark else arguments).rpartition("Action:")
    with suppress(ValueError, RecursionError):
        return name.strip() if has_action else "none", json.loads(arguments) if mark else {}
    return None


orms: dict[str, Any] = {
    "accuracy": MathAccuracy,
    "format": Format,
    "react_format": ReActFormat,
    "toolbench": ReactORM,
    "math": MathORM,
    "cosine": CosineReward,
    "repetition": RepetitionPenalty,
    "soft_overlong": SoftOverlong,
}
