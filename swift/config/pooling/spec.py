"""How a model turns a text into a class, a score or a vector. Training, inference and exports all follow this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

PoolingType = Literal["seq_cls", "embedding", "reranker", "generative_reranker"]
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
Pooling = Literal["lasttoken", "mean", "cls", "max"]

MOST_CLASSES = 100_000
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    task_type: PoolingType
    is_encoder: bool  # Its tokens attend in both directions.
    chat: bool  # Texts go through the chat template, and otherwise through the tokenizer alone.
    max_length: int | None = None  # The model was trained on texts of at most this many tokens.
    separator: int | None = None  # The tokens after the first of these have the token type 1.

    class_names: tuple[str, ...] = ()  # A classifier has one for each output.
    problem_type: ProblemType | None = None

    pooling: Pooling = "lasttoken"
    normalize: bool = True
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    generation_prompt: bool = False  # An embedded chat ends in the opening of an answer.

    answer_ids: tuple[int, ...] = ()  # A generative reranker's score is the first one's logit minus the second's.

    @property
    def has_classifier(self) -> bool:
        return self.task_type in ("seq_cls", "reranker")

    @property
    def ranks(self) -> bool:
        return self.task_type in ("reranker", "generative_reranker")

    @property
    def reads_one_token(self) -> bool:
        """Only then can texts share the tokens that they open with."""
        return not self.is_encoder and self.pooling == "lasttoken"

    def with_system(self, system: str | None) -> Self:
        """Makes a training's system prompt the prompt of every text, so that the result needs no flag."""
        if not system:
            return self
        names = ("query", "document", "system") if self.task_type == "embedding" else ("system",)
        prompts = {**self.prompts, **dict.fromkeys(names, system if self.chat else f"{system} ")}
        return replace(self, prompts=prompts, default_prompt_name="system")

    def prompt_for(self, side: Literal["query", "document"] | None) -> str:
        """Chooses as sentence-transformers' `encode_query`, `encode_document` and `encode` do."""
        names = {"query": ("query",), "document": _DOCUMENT_PROMPTS, None: ()}[side]
        name = next((name for name in names if name in self.prompts), self.default_prompt_name)
        return self.prompts.get(name or "", "")
