"""Finds a model's files, and reads all of them but the weights."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.train import Attention

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class ModelSource:
    name: str  # what checkpoints record: a hub id or an absolute path
    folder: Path
    trust_remote_code: bool = False

    def here(self) -> "ModelSource":
        """The same model on this node, which fetches its own copy of a hub model unless it sees the driver's."""
        if not (missing := missing_file(self.folder)):
            return self
        if Path(self.name).is_absolute():
            raise UsageError(f"{self.folder} has no {missing}.")
        return replace(self, folder=_download(self.name, revision=self.folder.name))

    def config(self) -> Any:
        from transformers import AutoConfig

        return self._read(AutoConfig, "config")

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self._read(AutoTokenizer, "tokenizer")
        # Without tokenizer files, transformers builds an empty tokenizer from the model's type.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise UsageError(f"{self.name} holds no tokenizer. Copy the base model's tokenizer files into it.")
        return tokenizer

    def processor(self) -> Any:
        """Its tokenizer is given its chat template, which is the one that knows of images."""
        from transformers import AutoProcessor

        if not any((self.folder / f"{name}_config.json").is_file() for name in ("preprocessor", "processor")):
            logger.warning("%s holds no processor, so it can be trained on text only.", self.name)
            return None
        processor = self._read(AutoProcessor, "processor")
        processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
        return processor

    def _read(self, auto_class: Any, what: str) -> Any:
        try:
            return auto_class.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # each format's parser has errors of its own
            if "trust_remote_code" in str(error):
                raise UsageError(
                    f"{self.name} needs its own code to run. Read it, then add --trust_remote_code."
                ) from None
            raise UsageError(f"Cannot read the {what} of {self.name}: {first_line(error)}") from None


def find_model(model: str, trust_remote_code: bool = False) -> ModelSource:
    """A local folder, or else a Hugging Face model, which is downloaded unless the cache holds all of it."""
    path = Path(model).expanduser()
    if path.is_dir():
        source = ModelSource(str(path.absolute()), path.absolute(), trust_remote_code)
    elif path.exists() or model.startswith(("/", ".", "~")) or model.endswith("/") or model.count("/") > 1:
        raise UsageError(f"--model {model}: there is no such folder.")
    else:
        source = ModelSource(model, _download(model), trust_remote_code)
    if (source.folder / "adapter_config.json").exists():
        raise UsageError(f"--model {model} is a LoRA adapter. Give its base model, and --adapters {model}.")
    if missing := missing_file(source.folder):
        raise UsageError(f"--model {model} is not a whole transformers model: {missing} is missing.")
    return source


def missing_file(folder: Path) -> str | None:
    if not (folder / "config.json").is_file():
        return "config.json"
    for name in _WEIGHTS:
        index = folder / f"{name}.index.json"
        if (folder / name).is_file():
            return None
        if index.is_file():
            try:
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError, TypeError):
                return f"a readable {index.name}"
            return next((shard for shard in shards if not (folder / shard).is_file()), None)
    return _WEIGHTS[0]


def _download(model: str, revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        for name in ("tokenizer_config.json", "tokenizer.json"):
            cached = try_to_load_from_cache(model, name, revision=revision)
            if isinstance(cached, str) and not missing_file(Path(cached).parent):
                return Path(cached).parent
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            wanted = [*_SMALL_FILES, weights]
            folder = Path(
                snapshot_download(model, revision=revision, allow_patterns=wanted, ignore_patterns=["onnx/*"])
            )
            if not missing_file(folder):
                break
    except Exception as error:  # the hub's errors share no base class with its HTTP client's
        raise UsageError(
            f"--model {model} is not a local folder, and Hugging Face did not provide it: {first_line(error)}"
        ) from None
    return folder


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def context_length(config: Any) -> int | None:
    """The longest sequence that the model was built for, where its config says."""
    text = config.get_text_config(decoder=True)
    for name in ("max_position_embeddings", "max_seq_len", "seq_length"):
        if isinstance(limit := getattr(text, name, None), int) and limit > 0:
            return limit
    return None


def is_multimodal(config: Any) -> bool:
    import transformers

    if getattr(config, "vision_config", None) is None:
        return False
    own_code = "AutoModelForImageTextToText" in getattr(config, "auto_map", ())
    return own_code or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def check_trainable(source: ModelSource, config: Any) -> None:
    import transformers

    if getattr(config, "quantization_config", None):
        raise UsageError(f"{source.name} is quantized, which is not supported. Use the unquantized model.")
    sees = is_multimodal(config) and not config.is_encoder_decoder
    if not sees and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "auto_map"):
        raise UsageError(f"{source.name} ({config.model_type}) is not a causal language model.")


def usable_attention(wanted: Attention | None, on_gpu: bool) -> Attention | None:
    """FlashAttention changes speed and not results, so its absence does not stop a job."""
    from transformers import utils

    if (
        wanted
        and wanted.startswith("flash")
        and not (on_gpu and getattr(utils, f"is_flash_attn_{wanted[-1]}_available")())
    ):
        logger.warning("--attn_impl %s is not available here, so torch's own attention kernel is used.", wanted)
        return None
    return wanted
