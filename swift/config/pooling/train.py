"""The flags that train a classifier, an embedding model or a reranker."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from swift.config.errors import UsageError
from swift.config.flags import Flags, flag, tokens_flag, weights_flag
from swift.config.pooling.spec import MOST_CLASSES, Pooling, ProblemType

LOSS_TYPES = {
    "seq_cls": (),
    "embedding": ("infonce", "cosine_similarity", "contrastive", "online_contrastive"),
    "reranker": ("pointwise_reranker", "listwise_reranker"),
    "generative_reranker": ("pointwise_reranker", "listwise_reranker"),
}
OLD_LOSS_NAMES = {
    **dict.fromkeys(("reranker", "generative_reranker"), "pointwise_reranker"),
    "listwise_generative_reranker": "listwise_reranker",
}
_FROM_VARIABLES = ("infonce_", "max_positive_", "max_negative_", "listwise_reranker_", "generative_reranker_")


@dataclass(frozen=True, kw_only=True)
class PoolingFlags(Flags):
    """Classifiers, embeddings and rerankers. From infonce_temperature on, each is also a variable, in upper case"""

    num_labels: int | None = weights_flag(
        None, "A classifier's outputs. Unset: from the rows.", at_least=1, below=MOST_CLASSES + 1
    )
    class_names: tuple[str, ...] = weights_flag((), "The classes in order. Unset: the model's, or the rows' sorted.")
    problem_type: ProblemType | None = weights_flag(None, "Unset: regression for fractions, or else single-label.")
    pooling: Pooling | None = weights_flag(None, "Unset: the model's, or mean for encoders and lasttoken for decoders.")
    mrl_dims: Mapping[str, Any] | None = weights_flag(None, 'Matryoshka sizes and weights, as in {"64": 1, "384": 1}.')
    infonce_temperature: float = weights_flag(0.1, "Similarities are divided by it.", above=0)
    infonce_use_batch: bool = weights_flag(True, "The documents of all the step's rows are negatives.")
    infonce_hard_negatives: int | None = flag(
        None, "Keep this many of a row's negatives, repeated if need be.", affects=("tokens", "weights"), at_least=0
    )
    infonce_mask_fake_negative: bool = weights_flag(False, "Leave out negatives that score above the positive.")
    infonce_fake_neg_margin: float = weights_flag(0.1, "How far above it they must score.")
    infonce_include_qq: bool = weights_flag(False, "The other queries are negatives too.")
    infonce_include_dd: bool = weights_flag(False, "So are the positive's similarities to other documents.")
    max_positive_samples: int = weights_flag(1, "Positives that a reranker draws from a row at each step.", at_least=1)
    max_negative_samples: int = weights_flag(7, "Negatives that it draws for each of them.", at_least=0)
    listwise_reranker_temperature: float = weights_flag(1.0, "Scores are divided by it.", above=0)
    listwise_reranker_min_group_size: int = weights_flag(2, "Rows with fewer documents are dropped.", at_least=2)
    generative_reranker_positive_token: str = tokens_flag("yes", "The score is this token's logit,")
    generative_reranker_negative_token: str = tokens_flag("no", "minus this one's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.class_names and self.num_labels not in (None, len(self.class_names)):
            raise UsageError(f"--class_names has {len(self.class_names)} names, and --num_labels is {self.num_labels}.")
        if len({name.casefold() for name in self.class_names}) < len(self.class_names):
            raise UsageError("--class_names has a name twice.")
        _ = self.matryoshka

    @property
    def matryoshka(self) -> tuple[tuple[int, float], ...]:
        try:
            sizes = tuple((int(size), float(weight)) for size, weight in (self.mrl_dims or {}).items())
        except (ValueError, TypeError):
            sizes = ((0, 0.0),)
        if not all(size > 0 and weight > 0 for size, weight in sizes):
            raise UsageError(f'--mrl_dims takes sizes and weights above 0, as in {{"64": 1}}, not {self.mrl_dims}.')
        return sizes

    def with_variables(self) -> Self:
        """ms-swift takes these from the environment. A flag wins over its variable."""
        flags = self
        for name in PoolingFlags.__dataclass_fields__:
            if name.startswith(_FROM_VARIABLES) and name not in self.given and (text := os.environ.get(name.upper())):
                try:
                    flags = flags.filled_in(**{name: text})
                except UsageError as error:
                    raise UsageError(str(error).replace(f"--{name}", name.upper())) from None
        return flags

    def idle_pooling_flags(self, task_type: str, loss_type: str | None) -> list[str]:
        def starting(*prefixes: str) -> str:
            return " ".join(name for name in PoolingFlags.__dataclass_fields__ if name.startswith(prefixes))

        is_infonce, other_type = loss_type == "infonce", f"with --task_type {task_type}"
        return self.without_effect(
            (task_type != "seq_cls", other_type, "num_labels class_names problem_type"),
            (task_type != "embedding", other_type, "pooling mrl_dims"),
            (not task_type.endswith("reranker"), other_type, "max_positive_samples max_negative_samples"),
            (task_type != "generative_reranker", other_type, starting("generative_reranker_")),
            (not is_infonce, "without --loss_type infonce", starting("infonce_")),
            (loss_type != "listwise_reranker", "without --loss_type listwise_reranker", starting("listwise_")),
            (is_infonce and not self.infonce_use_batch, "without in-batch negatives", starting("infonce_include_")),
            (not self.infonce_mask_fake_negative and is_infonce, "without that mask", "infonce_fake_neg_margin"),
        )
