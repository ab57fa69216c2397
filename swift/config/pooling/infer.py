"""The flags with which a classifier, an embedding model or a reranker answers."""

from dataclasses import dataclass

from swift.config.flags import Flags, answers_flag, needless
from swift.config.pooling.spec import ProblemType

_OF_GENERATION = """
    max_new_tokens temperature top_k top_p repetition_penalty stop_words enable_thinking separate_reasoning seed
    reasoning_parser agent_template logprobs top_logprobs max_logprobs stream
    response_format tool_choice parallel_tool_calls logit_bias
"""


@dataclass(frozen=True, kw_only=True)
class PooledOutputFlags(Flags):
    """Classes, vectors and scores"""

    problem_type: ProblemType | None = answers_flag(None, "How a classifier's outputs are read. Unset: as trained.")
    reranker_use_activation: bool | None = answers_flag(
        None, "Scores go through a sigmoid. Unset: true, but for a reward model."
    )
    dimensions: int | None = answers_flag(None, "Cut vectors to this Matryoshka size.", at_least=1)
    prompt_name: str | None = answers_flag(None, "The model's prompt for a text alone, such as query or document.")
    num_labels: int | None = needless("the weights have their number of outputs")

    def idle_output_flags(self, task_type: str) -> list[str]:
        other_type = f"with a model of --task_type {task_type}"
        of_generation = " ".join(name for name in _OF_GENERATION.split() if hasattr(self, name))
        return self.without_effect(
            (task_type != "causal_lm", f"{other_type}, which generates no text", of_generation),
            (task_type != "seq_cls", other_type, "problem_type"),
            (task_type != "embedding", other_type, "dimensions prompt_name"),
            (not task_type.endswith("reranker"), other_type, "reranker_use_activation"),
        )
