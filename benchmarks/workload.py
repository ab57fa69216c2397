"""The rows and the random models that the speed benchmarks use."""

import json
from pathlib import Path

import numpy as np

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3 = {
    "1.7B": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
}
# Each word is one token.
WORDS = ["the", "of", "and", "time", "people", "water", "day", "house", "small", "good", "work", "world"]


def lengths(rows: int, scale: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Tokens of each row, and of its answer."""
    rng = np.random.default_rng(0)
    total = np.maximum(4, np.clip(rng.lognormal(np.log(400), 0.9, rows), 32, 3900) * scale).astype(int)
    return total, np.maximum(1, total * rng.uniform(0.3, 0.9, rows)).astype(int)


def write_chats(path: Path, rows: int, scale: float) -> Path:
    rng = np.random.default_rng(1)
    pool = rng.choice(WORDS, 100_000).tolist()
    with path.open("w") as file:
        for total, answer, start in zip(*lengths(rows, scale), rng.integers(0, 90_000, rows), strict=True):
            words = pool[start : start + total]
            texts = {"system": "Answer.", "user": " ".join(words[answer:]), "assistant": " ".join(words[:answer])}
            file.write(json.dumps({"messages": [{"role": role, "content": texts[role]} for role in texts]}) + "\n")
    return path


def save_qwen3(size: str, folder: Path, tokenizer_folder: Path) -> Path:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

    shared = {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8}
    config = Qwen3Config(**QWEN3[size], **shared, tie_word_embeddings=size == "1.7B")
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    return folder
