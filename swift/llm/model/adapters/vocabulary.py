"""Finds the size of the vocabulary that an adapter was trained with, which need not be its base model's."""

import logging
from dataclasses import replace
from typing import Any

from swift.config.errors import UsageError
from swift.llm.model.adapters.files import SavedAdapter, mismatch
from swift.llm.model.adapters.module_paths import PREFIX
from swift.llm.model.loading.load import vocabulary_rows
from swift.llm.model.loading.source import ModelSource

logger = logging.getLogger(__name__)

_WHOLE = ("weight", "base_layer.weight", "original_module.weight", "token_adapter.base_layer.weight")
_TOKENS = "token_adapter.trainable_tokens_delta"
_PADDING_MULTIPLES = (8, 16, 32, 64, 128, 256, 512, 1024)


def vocabulary_size(model: Any, source: ModelSource, adapter: SavedAdapter) -> int:
    """Returns the number of rows that the embedding and the head need."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings() or model.get_input_embeddings()
    rows = vocabulary_rows(model)
    saved = _saved_size(adapter, names[embedding], names[head])
    base = replace(source, tokenizer_folder=None)
    own = len(source.tokenizer_in(adapter.folder) or ())
    tokens = own or len(base.tokenizer())
    if tokens > rows and own <= len(base.tokenizer()):  # Some models have no rows for their last tokens.
        tokens = rows
    size = saved or max(rows, tokens, _last_trained_token(adapter.config) + 1)
    if size < tokens:
        tokenizer = f"{'its' if own else 'the base'} tokenizer has {tokens}"
        problem = f"it was saved with a vocabulary of {size} tokens, and {tokenizer}"
        raise mismatch(adapter.folder, problem, "the base model and the tokenizer")
    if size > rows and not own:
        problem = f"The adapter in {adapter.folder} has a vocabulary of {size} tokens, and --model has {rows}"
        if all(size != rows + -rows % multiple for multiple in _PADDING_MULTIPLES):
            raise UsageError(f"{problem}. Copy the files of the tokenizer that it was trained with into its folder.")
        logger.warning("%s. It holds no tokenizer, so the added rows are taken to be padding.", problem)
    lacking = [names[end] for end in (embedding, head) if not _has_rows(adapter, names[end])]
    if size > rows and len(lacking) > (embedding.weight is head.weight):
        logger.warning(
            "The adapter in %s adds %d tokens and holds no rows for them in %s, so those are the mean of the others.",
            *(adapter.folder, size - rows, " and ".join(lacking)),
        )
    return size


def _saved_size(adapter: SavedAdapter, embedding: str, head: str) -> int | None:
    axes = {f"{end}.{rest}": 0 for end in (embedding, head) for rest in _WHOLE}
    axes |= {f"{embedding}.lora_embedding_A": -1, f"{head}.lora_B.weight": 0}
    tensors = adapter.tensors
    return next((tensors[PREFIX + key].shape[axis] for key, axis in axes.items() if PREFIX + key in tensors), None)


def _has_rows(adapter: SavedAdapter, module: str) -> bool:
    return any(f"{PREFIX}{module}.{rest}" in adapter.tensors for rest in (*_WHOLE, _TOKENS))


def _last_trained_token(config: Any) -> int:
    given = config.trainable_token_indices or []
    groups = given.values() if isinstance(given, dict) else [given]
    return max((int(index) for indices in groups for index in indices), default=-1)
