"""The flags of exports for Ollama and llama.cpp."""

from dataclasses import dataclass
from typing import Literal, get_args

from swift.config.flags import Flags, answers_flag, neutral_flag, weights_flag

GgufType = Literal[
    "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k"
]
_PARAMETERS = "temperature top_k top_p repetition_penalty max_new_tokens stop_words"


@dataclass(frozen=True, kw_only=True)
class OllamaFlags(Flags):
    """Ollama and llama.cpp"""

    to_ollama: bool = neutral_flag(False, "Write a Modelfile and the weights, for `ollama create`.")
    to_gguf: bool = neutral_flag(False, "Write the weights as one GGUF file, with llama.cpp's tools.")
    gguf_type: GgufType = weights_flag(
        "f16", "The type of the GGUF file's weights.", spellings={name.upper(): name for name in get_args(GgufType)}
    )
    llama_cpp: str | None = neutral_flag(None, "A folder of llama.cpp, whose tools are preferred to those on PATH.")
    temperature: float | None = answers_flag(None, "For the Modelfile. Unset: as `swift infer` has it.", at_least=0)
    top_k: int | None = answers_flag(None, "The same.", at_least=-1)
    top_p: float | None = answers_flag(None, "The same.", above=0)
    repetition_penalty: float | None = answers_flag(None, "The same.", above=0)
    max_new_tokens: int | None = answers_flag(None, "The Modelfile's limit of an answer. Unset: Ollama's.", at_least=1)
    stop_words: tuple[str, ...] = answers_flag((), "More strings that end an answer in Ollama.")

    def idle_flags(self) -> list[str]:
        return super().idle_flags() + self.without_effect(
            (not self.to_ollama, "without --to_ollama", _PARAMETERS),
            (not self.to_gguf, "without --to_gguf", "gguf_type"),
            (not self.to_gguf and not self.to_ollama, "without --to_gguf", "llama_cpp"),
        )
