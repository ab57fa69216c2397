"""What `ollama create` needs of a folder of safetensors. It reads the layout that transformers 4 wrote."""

import re
import shutil
from pathlib import Path
from typing import Any

from swift.system.files import read_json, write_json

# Ollama 0.24 has a converter for each of these, and for no other generative model.
_ARCHITECTURES = {
    *(f"{name}ForCausalLM" for name in ("Llama", "Mixtral", "Ministral3", "Qwen2", "Qwen3Next", "Phi3", "Cohere")),
    *(f"{name}ForCausalLM" for name in ("Gemma", "Gemma2", "Gemma3", "Gemma4", "Olmo3", "GptOss", "DeepseekV3")),
    *(f"{name}ForCausalLM" for name in ("Glm4MoeLite", "Lfm2", "Lfm2Moe", "NemotronH", "Laguna", "DeepseekOCR")),
    *(f"{name}ForConditionalGeneration" for name in ("Mllama", "Llama4", "Mistral3", "Gemma3", "Gemma3n", "Gemma4")),
    *(f"{name}ForConditionalGeneration" for name in ("Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")),
    *(f"{name}ForConditionalGeneration" for name in ("GlmOcr", "Lfm2Vl")),
}
_ROPE_TYPES = {"llama": ("linear", "llama3"), "mixtral": ("linear",), "qwen2": ("yarn",), "phi3": ("longrope",)}
_BASE_FILES = ("tokenizer.model", "special_tokens_map.json", "preprocessor_config.json")
_QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def why_not_imported(config: Any, tokenizer: Any, base: Path) -> str | None:
    """Names what Ollama's importer would refuse, or would silently get wrong."""
    architecture, kind = next(iter(config.architectures or ()), config.model_type), config.model_type
    if architecture not in _ARCHITECTURES:
        return f"has no importer for {architecture}"
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if rope not in ("default", *_ROPE_TYPES.get(kind, (rope,))):
        return f"does not import the RoPE scaling {rope}"
    if kind == "llama" and (
        config.attention_bias or config.head_dim * config.num_attention_heads != config.hidden_size
    ):
        return "does not import a Llama with attention biases, or with a head size of its own"
    is_byte_level = "ByteLevel" in str(tokenizer.backend_tokenizer.pre_tokenizer) if tokenizer.is_fast else False
    if not (is_byte_level or (base / "tokenizer.model").is_file() or kind.startswith("gemma4")):
        return "imports this kind of tokenizer only from a tokenizer.model, which the model lacks"
    return None


def complete_tokenizer(folder: Path, base: Path, tokenizer: Any, adds_bos: bool) -> None:
    """Adds what transformers 5 no longer saves. llama.cpp's converter reads it too."""
    for name in _BASE_FILES:
        if (base / name).is_file() and not (folder / name).exists():
            shutil.copyfile(base / name, folder / name)
    added = tokenizer.added_tokens_decoder
    if new := {token.content: number for number, token in added.items() if number >= tokenizer.vocab_size}:
        write_json(folder / "added_tokens.json", new)
    settings = read_json(folder / "tokenizer_config.json") | {"add_bos_token": adds_bos, "add_eos_token": False}
    settings["added_tokens_decoder"] = {number: token.__getstate__() for number, token in added.items()}
    write_json(folder / "tokenizer_config.json", settings)


def name_nearest_pre_tokenizer(folder: Path) -> list[str]:
    """Ollama knows a pre-tokenizer by the regex of its Split. Without one it cuts punctuation from the space before it.

    Qwen2's is far nearer to one that keeps digits apart. As `Contiguous` it splits nothing in transformers.
    """
    if (folder / "tokenizer.model").exists():
        return []
    saved = read_json(folder / "tokenizer.json")
    steps = (saved["pre_tokenizer"] or {}).get("pretokenizers", [saved["pre_tokenizer"] or {}])
    if any(step.get("type") == "Split" for step in steps):
        return []
    if not any(re.search("[0-9]{2}", token) for token in saved["model"]["vocab"]):
        split = {"type": "Split", "pattern": {"Regex": _QWEN2_SPLIT}, "behavior": "Contiguous", "invert": False}
        saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, *steps]}
        write_json(folder / "tokenizer.json", saved)
        unlike = "blank lines and indents"
    else:
        unlike = "punctuation and numbers"
    return [f"Ollama does not know this tokenizer, and cuts {unlike} into other tokens. --to_gguf true avoids that."]
