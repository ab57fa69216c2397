"""Tiny encoders and decoders, and rows of uneven length, for classifiers, embedding models and rerankers."""

import random
from functools import cache

import torch
import transformers
from tiny import save_tiny_model, tiny_causal_lm, write_rows
from toy_models import toy_tokenizer

WORDS = [first + second for first in "abcdef" for second in "ghijkl"]
CLASSES = ["billing", "other", "shipping"]
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_SPECIAL = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
ENCODERS = {
    "bert": _SIZES | _NO_DROPOUT,
    "roberta": _SIZES | _NO_DROPOUT | {"pad_token_id": 0},
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4}
    | dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0),
    "modernbert": _SIZES | _SPECIAL | {"local_attention": 8, "classifier_pooling": "mean"},
}


def save_encoder(folder, family="bert", **options):
    """It is saved with the head of masked language modelling, as published encoders are."""
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=128, model_input_names=names).save_pretrained(folder)
    sizes = ENCODERS[family] | {"vocab_size": len(vocabulary), "initializer_range": 0.2} | options
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder


def save_decoder(folder):
    """Its tokenizer has the tokens yes and no."""
    (tokenizer := toy_tokenizer("chatml")).add_tokens(["yes", "no"])
    save_tiny_model(folder, tiny_causal_lm(vocab_size=len(tokenizer), tie_word_embeddings=True))
    tokenizer.save_pretrained(folder)
    return folder


def pooling_rows(kind, count=12):
    rng, seen = random.Random(0), set()

    def text():
        while (new := " ".join(rng.choices(WORDS, k=rng.choice([1, 3, 8, 30])))) in seen:
            pass
        seen.add(new)
        return new

    builders = {
        "single": lambda at: {"text": text(), "label": CLASSES[at % 3]},
        "multi": lambda at: {"text": text(), "label": [index for index in range(3) if at >> index & 1]},
        "regression": lambda at: {"sentence1": text(), "sentence2": text(), "label": rng.random()},
        "triplets": lambda at: {"anchor": text(), "positive": text(), "negative": text()},
        "scored": lambda at: {"sentence1": text(), "sentence2": text(), "score": rng.randint(0, 4) / 4},
        "binary": lambda at: {"sentence1": text(), "sentence2": text(), "label": at % 2},
        "lists": lambda at: {"query": text(), "positive": text(), "negatives": [text() for _ in range(1 + at % 3)]},
    }
    return [builders[kind](at) for at in range(count)]


class PoolingFiles:
    """Builds each model and each file of rows once."""

    def __init__(self, folder):
        self.model = cache(
            lambda name: save_decoder(folder / name) if name == "decoder" else save_encoder(folder / name, name)
        )
        self.rows = cache(lambda kind: write_rows(folder / f"{kind}.jsonl", pooling_rows(kind)))
