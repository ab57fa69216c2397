"""Loads a model to quantize it or to measure its loss, and refuses beforehand what cannot be quantized."""

import gc
import logging
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from swift.config.errors import UsageError
from swift.llm.data.rows import Row
from swift.llm.model.config import default_dtype, own_dtype, quantized_by, usable_attention
from swift.llm.model.loading.load import bitsandbytes_config, empty_model, grow_vocabulary, load_model, loading_options
from swift.llm.model.loading.preprocessor import Preprocessor
from swift.llm.model.loading.source import ModelSource, check_trainable
from swift.llm.model.settings import LoadSettings
from swift.llm.quantization.batches import calibration_inputs
from swift.llm.quantization.layers import LayerChoice
from swift.llm.quantization.loss import validation_loss
from swift.llm.quantization.scheme import Scheme

logger = logging.getLogger(__name__)


class Quantizer:
    """Making one loads no weights. Its methods take the model anew, since an adapter is merged in between."""

    def __init__(self, base: ModelSource, preprocessor: Preprocessor, scheme: Scheme, loading: LoadSettings) -> None:
        config, self._on_gpu = preprocessor.config, torch.cuda.is_available()
        if method := quantized_by(config):
            raise UsageError(f"{base.name} is quantized already, by {method}. Give the original as --model.")
        check_trainable(base, config)
        self.choice = LayerChoice.of(empty_model(base), scheme)
        if not self.choice.widths:
            raise UsageError(f"{base.name} has no linear layers that {scheme.method} takes. Try --quant_method bnb.")
        scheme.check_widths(self.choice.widths)
        if self.choice.unquantized_experts:
            cause = "bitsandbytes takes none" if scheme.method == "bnb" else "transformers could not read them again"
            logger.warning("This model's fused experts keep their full size, since %s.", cause)
        self._scheme, self._preprocessor, self._loading = scheme, preprocessor, loading
        self._attention = usable_attention(loading.attn_impl, self._on_gpu)
        # A CPU computes in float32, and the result still has the model's own precision.
        self._computed_in = loading.torch_dtype or default_dtype(config, self._on_gpu)
        self._stored_in = loading.torch_dtype or own_dtype(config)

    def load(self, source: ModelSource) -> Any:
        """Loads a model to run it, over all GPUs and then the host's memory."""
        return self._load(source, self._computed_in, device_map="auto" if self._on_gpu else None)

    def loss(self, source: ModelSource, rows: Iterable[Row]) -> float:
        return validation_loss(self.load(source), rows, self._preprocessor.vision)

    def write(
        self,
        source: ModelSource,
        rows: list[Row],
        batch_size: int,
        folder: Path,
        shard_bytes: int,
        layer_done: Callable[[], None],
    ) -> None:
        """Writes the quantized weights, their config and the model's own code."""
        if self._scheme.method == "bnb":
            settings = bitsandbytes_config(
                replace(self._loading, torch_dtype=self._stored_in), [*self.choice.unquantized]
            )
            placement = "auto" if self._on_gpu else "cpu"
            model = self._load(source, self._stored_in, quantization_config=settings, device_map=placement)
            model.save_pretrained(folder, max_shard_size=shard_bytes)
        else:
            from swift.llm.quantization.compressor import compress, write_compressed  # These need the extra.

            model = self._load(source, self._computed_in)
            inputs = calibration_inputs(rows, self._preprocessor.vision, batch_size)
            compressor = compress(model, self._preprocessor.tokenizer, self._scheme, self.choice, inputs, layer_done)
            write_compressed(model, compressor, self.choice, folder, getattr(torch, self._stored_in), shard_bytes)
        for path in source.folder.glob("*.py"):
            shutil.copyfile(path, folder / path.name)

    def _load(self, source: ModelSource, dtype: str, **options: Any) -> Any:
        gc.collect()  # The model before this one holds itself through its hooks.
        config, device = source.config(), torch.device("cuda" if self._on_gpu else "cpu")
        options = loading_options(replace(self._loading, bits=None), config, device) | options
        # As for training, MXFP4 is dequantized.
        model = load_model(source, getattr(torch, dtype), self._attention, to_train=True, must_be_whole=True, **options)
        grow_vocabulary(model, source)
        model.generation_config = GenerationConfig()  # The export writes its own, and saving refuses many a model's.
        return model.eval()
