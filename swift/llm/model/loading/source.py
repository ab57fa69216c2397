"""Finds a model's files, and reads all of them but the weights."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError, first_line
from swift.config.pooling.spec import PoolingSpec
from swift.llm.hub import Repository
from swift.llm.model.config import is_classifier, is_encoder, is_multimodal, is_mxfp4, quantized_by
from swift.llm.model.loading.overrides import ModelOverrides
from swift.llm.model.settings import SourceSettings
from swift.system.files import read_json

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_TOKENIZER = "tokenizer_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class ModelSource:
    name: str  # Checkpoints record this hub id or absolute path.
    folder: Path
    trust_remote_code: bool = False
    overrides: ModelOverrides = field(default_factory=ModelOverrides)
    repository: Repository | None = None
    tokenizer_folder: Path | None = None
    scores: bool = False  # The model is loaded with a head that gives one score, in place of its output head.
    pooling: PoolingSpec | None = None  # With this it is loaded as a classifier, or for embeddings without a head.

    def here(self) -> "ModelSource":
        """Returns the model on this node, which downloads a hub model unless it sees the driver's copy."""
        if not (missing := missing_file(self.folder)):
            return self
        if self.repository is None:
            raise UsageError(f"{self.folder} has no {missing}.")
        revision = self.repository.revision if self.repository.on_modelscope else self.folder.name
        return replace(self, folder=_download(replace(self.repository, revision=revision), with_weights=True))

    def with_weights_of(self, folder: Path) -> "ModelSource":
        """Switches to a full checkpoint, whose config may already hold the RoPE scaling."""
        config = read_json(folder / "config.json")
        is_scaled = "factor" in str(config.get("text_config", config).get("rope_parameters"))
        overrides = replace(self.overrides, rope=None) if is_scaled else self.overrides
        return replace(self, folder=folder, overrides=overrides)

    def with_vocabulary_of(self, adapter: Path) -> "ModelSource":
        """Switches to the adapter's tokenizer, if that has other tokens."""
        own = self.tokenizer_in(adapter)
        differs = own is not None and own.get_vocab() != self.tokenizer().get_vocab()
        return replace(self, tokenizer_folder=adapter) if differs else self

    def tokenizer_in(self, adapter: Path) -> Any:
        """Returns the tokenizer that was saved with an adapter, or None."""
        if not (adapter / _TOKENIZER).is_file():
            return None
        try:
            return replace(self, name=str(adapter), tokenizer_folder=adapter).tokenizer()
        except UsageError as error:
            logger.warning("The tokenizer in %s is not used. %s", adapter, error)
            return None

    def config(self) -> Any:
        from transformers import AutoConfig

        self.overrides.change_config(config := self._read(AutoConfig, "config"))
        if self.scores:
            if is_classifier(config.architectures) and config.num_labels != 1:
                raise UsageError(f"{self.name} has {config.num_labels} labels, and a reward model has one score.")
            config.num_labels = 1
        if self.pooling and self.pooling.has_classifier:
            names = self.pooling.class_names or ("LABEL_0",)
            config.id2label, config.label2id = dict(enumerate(names)), {name: at for at, name in enumerate(names)}
            config.problem_type = self.pooling.problem_type
        return config

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self._read(AutoTokenizer, "tokenizer")
        # Without tokenizer files, transformers builds an empty tokenizer from the model's type.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise UsageError(f"{self.name} holds no tokenizer. Copy the base model's tokenizer files into it.")
        self._change(tokenizer)
        return tokenizer

    def processor(self) -> Any:
        """The tokenizer is given the processor's chat template, which is the one that handles images."""
        from transformers import AutoProcessor

        if not any((self.folder / f"{name}_config.json").is_file() for name in ("preprocessor", "processor")):
            logger.warning("%s holds no processor, so it can be trained on text only.", self.name)
            return None
        processor = self._read(AutoProcessor, "processor")
        if self._folder_of("tokenizer") != self._folder_of("processor"):  # An adapter was saved with only a tokenizer.
            tokenizer = self.tokenizer()
            if tokenizer.get_vocab() != processor.tokenizer.get_vocab():
                processor.tokenizer = tokenizer
        processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
        self._change(processor.tokenizer)
        processor.chat_template = self.overrides.chat_template or processor.chat_template
        return processor

    def _change(self, tokenizer: Any) -> None:
        self.overrides.change_tokenizer(tokenizer)
        if self.pooling and tokenizer.pad_token is None:  # Other programs pad their batches.
            tokenizer.pad_token = tokenizer.eos_token

    def _folder_of(self, what: str) -> Path:
        own, pattern = self.tokenizer_folder, {"tokenizer": _TOKENIZER, "processor": "*processor_config.json"}.get(what)
        return own if own and pattern and any(own.glob(pattern)) else self.folder

    def _read(self, auto_class: Any, what: str) -> Any:
        self.overrides.run_plugins()
        try:
            return auto_class.from_pretrained(self._folder_of(what), trust_remote_code=self.trust_remote_code)
        except Exception as error:  # Each format's parser has errors of its own.
            if "trust_remote_code" in str(error):
                raise UsageError(f"{self.name} needs its own code. Read it, then add --trust_remote_code.") from None
            raise UsageError(f"Cannot read the {what} of {self.name}: {first_line(error)}") from None


def find_model(settings: SourceSettings | str, with_weights: bool = True) -> ModelSource:
    """Finds a local folder, or else a hub's model, which is downloaded unless the cache holds all of it."""
    settings = SourceSettings(model=settings) if isinstance(settings, str) else settings
    model, path, overrides = settings.model, Path(settings.model).expanduser(), ModelOverrides.of(settings)
    if path.is_dir():
        source = ModelSource(str(path.absolute()), path.absolute(), settings.trust_remote_code, overrides)
        if settings.model_revision:
            logger.warning("--model_revision has no effect on a local folder.")
    elif path.exists() or model.startswith(("/", ".", "~")) or model.endswith("/") or model.count("/") > 1:
        raise UsageError(f"--model {model}: there is no such folder.")
    else:
        repository = Repository.named(model, "model", settings, settings.model_revision)
        folder = _download(repository, with_weights)
        source = ModelSource(repository.id, folder, settings.trust_remote_code, overrides, repository)
    if (source.folder / "adapter_config.json").exists():
        raise UsageError(f"--model {model} is a LoRA adapter. Give its base model, and --adapters {model}.")
    if (missing := missing_file(source.folder)) and (with_weights or missing == "config.json"):
        raise UsageError(f"--model {model} is not a whole transformers model: {missing} is missing.")
    return source


def weight_paths(folder: Path) -> list[Path]:
    """Lists the weight files that the folder should hold, which are the shards in its index if it has one."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return sorted({folder / shard for shard in read_json(index)["weight_map"].values()})
    return [folder / _WEIGHTS[0]]


def missing_file(folder: Path) -> str | None:
    if not (folder / "config.json").is_file():
        return "config.json"
    try:
        return next((path.name for path in weight_paths(folder) if not path.is_file()), None)
    except (UsageError, KeyError, TypeError):
        return "a readable .index.json file"


def _download(repository: Repository, with_weights: bool) -> Path:
    for name in ("tokenizer_config.json", "tokenizer.json"):
        if (cached := repository.cached(name)) and not missing_file(cached):
            return cached
    if not with_weights:
        return repository.download(_SMALL_FILES)
    folder = repository.download([*_SMALL_FILES, "model*.safetensors"])
    return repository.download([*_SMALL_FILES, "pytorch_model*.bin"]) if missing_file(folder) else folder


def check_trainable(source: ModelSource, config: Any) -> None:
    import transformers

    if (method := quantized_by(config)) not in (None, "bitsandbytes"):
        raise UsageError(
            f"{source.name} is quantized by {method}, which cannot be trained here. "
            "Use the unquantized model, with --quant_method bnb. If none is published, load this one in transformers, "
            "dequantize it, and save that."
        )
    if is_mxfp4(config):
        logger.warning("%s is stored in MXFP4. It is dequantized as it loads, and takes more memory.", source.name)
    if source.pooling:
        return
    if is_encoder(config) and not hasattr(config, "auto_map"):
        raise UsageError(
            f"{source.name} is an encoder, and cannot generate. Set --task_type seq_cls, embedding or reranker."
        )
    is_vision_language = is_multimodal(config) and not config.is_encoder_decoder
    has_own_code = hasattr(config, "auto_map")
    if not (is_vision_language or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or has_own_code):
        raise UsageError(f"{source.name} ({config.model_type}) is not a causal language model.")
