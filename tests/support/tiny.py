"""Tiny random models, and chats of very uneven length."""

import json
import random

import torch
from toy_models import chat, toy_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # large weights, so that a wrong mask or position shows in the loss
}


def tiny_causal_lm(model_type="qwen3", sizes=SIZES, **options):
    tokens = {"vocab_size": len(toy_tokenizer("chatml")), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | tokens | options))


def save_tiny_model(folder, model=None):
    (model or tiny_causal_lm(tie_word_embeddings=True)).save_pretrained(folder)
    toy_tokenizer("chatml").save_pretrained(folder)
    return folder


def save_separate_experts(folder):
    from separate_experts import SeparateExperts, SeparateExpertsConfig

    SeparateExpertsConfig.register_for_auto_class()
    SeparateExperts.register_for_auto_class("AutoModelForCausalLM")
    torch.manual_seed(0)
    config = SeparateExpertsConfig(**SIZES, vocab_size=len(toy_tokenizer("chatml")))
    return save_tiny_model(folder, SeparateExperts(config))


def write_uneven_chats(path, rows, seed=0):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices("abcdef ", k=rng.choice([1, 3, 10, 40, 150]))).strip() or "a"

    chats = [chat(*(text() for _ in range(rng.choice([2, 2, 4])))) for _ in range(rows)]
    return write_rows(path, chats)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
