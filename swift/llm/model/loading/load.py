"""Loads a transformers model from its files, with the size of vocabulary that it needs."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.core_model_loading import Transpose
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from swift.config.errors import UsageError, first_line
from swift.llm.model.config import has_experts, is_encoder, is_multimodal, is_mxfp4, quantized_by
from swift.llm.model.gpu import require_kernels, warn_of_emulation
from swift.llm.model.loading.score_head import is_of_the_head, scoring_class
from swift.llm.model.loading.source import ModelSource
from swift.llm.model.loading.weight_files import read_files
from swift.llm.model.parameters import full_shape
from swift.llm.model.settings import LoadSettings
from swift.llm.model.structure import language_layers
from swift.system.malloc_tuning import returning_freed_tensors

logger = logging.getLogger(__name__)

Writable = Callable[[torch.Tensor], AbstractContextManager[Any]]


@contextmanager
def _transposing_by_whole_shapes() -> Iterator[None]:
    """transformers transposes fused experts whose shape is not the model's, which under ZeRO-3 is always empty."""
    convert = Transpose.convert

    def by_whole_shape(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.check_dims:
            shape = full_shape(kwargs["model"].get_parameter(kwargs["full_layer_name"]))
            kwargs["model"] = SimpleNamespace(get_parameter=lambda _: SimpleNamespace(shape=shape))
        return convert(self, *args, **kwargs)

    Transpose.convert = by_whole_shape  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Transpose.convert = convert  # type: ignore[method-assign]


@_transposing_by_whole_shapes()
@returning_freed_tensors()
def load_model(
    source: ModelSource,
    dtype: torch.dtype,
    attention: str | None,
    *,
    to_train: bool = False,
    must_be_whole: bool = False,
    new_weights: list[str] | None = None,
    **options: Any,
) -> Any:
    """Passes `options` on to transformers' `from_pretrained`. `new_weights` gets the names that the files lack."""
    config = source.config()
    if attention is None and getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None):
        attention = "eager"  # torch's kernel has no soft cap.
    if _has_classifier(source) and (padding := source.tokenizer().pad_token_id) is not None:
        config.get_text_config().pad_token_id = padding  # A classifier finds the end of each row by it.
    try:
        model_class = _auto_class(config, source)
        _import_parts(config)
        folder: Path | None = source.folder
        if is_mxfp4(config) and (to_train or "quantization_config" in options):
            del config.quantization_config
            model_class = model_class._model_mapping[type(config)]  # An auto class would look for files.
            folder, options = None, options | _dequantized(source, dtype)
        options |= {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": source.trust_remote_code}
        options |= {"ignore_mismatched_sizes": True} if source.pooling and to_train else {}
        model, report = model_class.from_pretrained(folder, config=config, output_loading_info=True, **options)
    except (OSError, SafetensorError, ValueError, ImportError) as error:
        raise UsageError(f"Cannot load {source.name}: {first_line(error)}") from error
    for module in model.modules():
        # On such CPUs bitsandbytes would repack the weights for a kernel that cannot train, and fails on narrow layers.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    absent = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    if new_weights is not None:
        new_weights += absent
    if report["mismatched_keys"]:
        logger.warning("%s has another number of labels, so its last layer starts anew.", source.name)
    # A classifier's head begins in training or comes with an adapter, and an embedding model uses no pooler.
    expected = [name for name in absent if source.pooling and (is_of_the_head(model, name) or "pooler." in name)]
    if missing := sorted({*absent} - {"score.weight", *expected}):
        if must_be_whole:
            raise UsageError(f"transformers finds no {missing[0]} in {source.name}, of {len(missing)} that it lacks.")
        logger.warning("%s lacks %d weights, such as %s. They start random.", source.name, len(missing), missing[0])
    return model


def _import_parts(config: Any) -> None:
    """ZeRO-3 strips the decorators off any class that is first imported while it builds a model.

    A vision-language model imports its parts as it builds them, and the next model in this process would fail.
    """
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        transformers.MODEL_MAPPING.get(type(part), None)


def _dequantized(source: ModelSource, dtype: torch.dtype) -> dict[str, Any]:
    """With transformers' own `Mxfp4Config(dequantize=True)`, every ZeRO-3 rank would load the whole model."""
    shapes_only = is_deepspeed_zero3_enabled() and torch.distributed.get_rank() > 0
    files = read_files(source.folder, dtype, shapes_only)
    options: dict[str, Any] = {"state_dict": {key: tensor for file in files for key, tensor in file}}
    if (source.folder / "generation_config.json").is_file():
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(source.folder)
    return options


def loading_options(settings: LoadSettings, config: Any, device: torch.device, spread: bool = False) -> dict[str, Any]:
    """With `spread`, the layers are split across all GPUs by a device map."""
    require_kernels(device)
    warn_of_emulation(device, settings.torch_dtype)
    options: dict[str, Any] = {}
    if settings.experts_impl and has_experts(config):
        options["experts_implementation"] = settings.experts_impl
    if settings.bits and not quantized_by(config):
        options["quantization_config"] = bitsandbytes_config(settings, _outside_the_language_layers(config))
    if spread or settings.bits or quantized_by(config):  # Weights are quantized on the device that keeps them.
        options["device_map"] = "balanced" if spread else {"": device}
    return options


def bitsandbytes_config(settings: LoadSettings, unquantized: list[str] | None) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=settings.bits == 4,
        load_in_8bit=settings.bits == 8,
        llm_int8_skip_modules=unquantized,
        bnb_4bit_compute_dtype=settings.bnb_4bit_compute_dtype or settings.torch_dtype,
        bnb_4bit_quant_type=settings.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=settings.bnb_4bit_use_double_quant,
        bnb_4bit_quant_storage=settings.bnb_4bit_quant_storage,
    )


def _outside_the_language_layers(config: Any) -> list[str] | None:
    """Lists the layers not to quantize, since a tower suffers from it. None means only the head."""
    if is_encoder(config):  # These may be new, and then have no weights to quantize.
        return ["pooler", ".*\\.pooler", "pre_classifier", "classifier", "head"]
    if not is_multimodal(config):
        return None
    with torch.device("meta"):
        model = _auto_class(config).from_config(copy.deepcopy(config))
    inside = {module for layer in language_layers(model) for module in layer.modules()}
    outside = {name: module for name, module in model.named_modules() if module not in inside}
    return [*(name for name, module in outside.items() if isinstance(module, torch.nn.Linear)), "score"]


def empty_model(source: ModelSource) -> Any:
    """Builds the model on the meta device, without memory for its weights."""
    config = source.config()
    if is_mxfp4(config):
        del config.quantization_config
    with torch.device("meta"):
        model = _auto_class(config, source).from_config(config, trust_remote_code=source.trust_remote_code)
        grow_vocabulary(model, source)
    return model


def _has_classifier(source: ModelSource) -> bool:
    return source.scores or bool(source.pooling and source.pooling.has_classifier)


def _auto_class(config: Any, source: ModelSource | None = None) -> Any:
    if source and source.pooling and source.pooling.task_type == "embedding":
        return transformers.AutoModel
    generating = (
        transformers.AutoModelForImageTextToText if is_multimodal(config) else transformers.AutoModelForCausalLM
    )
    return scoring_class(config, generating) if source and _has_classifier(source) else generating


def grow_vocabulary(model: Any, source: ModelSource, writable: Writable = nullcontext) -> None:
    """Adds rows for the tokens of `--new_special_tokens`."""
    if source.overrides.new_tokens:
        resize_vocabulary(model, max(len(source.tokenizer()), vocabulary_rows(model)), writable)


def vocabulary_rows(model: Any) -> int:
    return full_shape(model.get_input_embeddings().weight)[0]


def resize_vocabulary(model: Any, size: int, writable: Writable = nullcontext) -> None:
    """A new token's row starts as the mean of the others, which is the same under every engine."""
    if size == (before := vocabulary_rows(model)):
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    ends = [model.get_input_embeddings(), model.get_output_embeddings()] if size > before else []
    for weight in dict.fromkeys(end.weight for end in ends if end is not None):
        with writable(weight):
            weight.data[before:] = weight.data[:before].mean(0, dtype=torch.float32)
