"""Completes the flags of infer, deploy and export from what a checkpoint recorded. It imports no torch."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from swift.config.data import ReadingFlags
from swift.config.errors import UsageError
from swift.config.infer import ServingFlags, TrainedFlags
from swift.config.model import ModelFlags
from swift.config.pooling.spec import PoolingSpec, ProblemType
from swift.llm.checkpoint import latest
from swift.llm.infer.trained import Adapter
from swift.llm.model.loading.pooling_files import find_spec
from swift.llm.model.loading.source import ModelSource, find_model
from swift.llm.model.settings import SourceSettings
from swift.pipelines.model_kind import ModelKind
from swift.system.files import read_json

F = TypeVar("F", bound=TrainedFlags)

# trust_remote_code and external_plugins are never restored, so that a folder cannot allow its own code to run.
BASE_MODEL_FLAGS = ("model", "model_revision", "use_hf", "rope_scaling", "max_model_len")
_PROMPT_FLAGS = ("system", "use_chat_template", "agent_template", "max_pixels", "model_kwargs", "new_special_tokens")
_QUANTIZATION_FLAGS = ("quant_method", "quant_bits", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
RESTORED_FLAGS = (*BASE_MODEL_FLAGS, *_PROMPT_FLAGS, *_QUANTIZATION_FLAGS, "torch_dtype")
_TRAINING_DEFAULTS: dict[str, Any] = {
    "use_chat_template": ReadingFlags.use_chat_template,
    "bnb_4bit_quant_type": ModelFlags.bnb_4bit_quant_type,
    "bnb_4bit_use_double_quant": ModelFlags.bnb_4bit_use_double_quant,
}


def find_adapters(flags: F) -> tuple[F, list[Adapter]]:
    """Also moves `--ckpt_dir` to `--model` or `--adapters`, and an adapter that was given as `--model`."""
    specs = list(flags.adapters)
    for name in ("ckpt_dir", "model"):
        given = getattr(flags, name)
        folder = _checkpoint_in(given, name) if given and (name == "ckpt_dir" or Path(given).is_dir()) else None
        if folder and (folder / "adapter_config.json").is_file():
            specs.append(str(folder))
            flags = replace(flags, adapters=(*specs,), ckpt_dir=None, model="" if name == "model" else flags.model)
        elif folder and (name == "ckpt_dir" or folder != Path(given).absolute()):
            flags = replace(flags, model=str(folder), ckpt_dir=None)
    adapters: list[Adapter] = []
    for spec in specs:
        label, _, path = spec.partition("=") if "=" in spec and not Path(spec).exists() else (None, "", spec)
        if not ((folder := _checkpoint_in(path, "adapters")) / "adapter_config.json").is_file():
            raise UsageError(f"--adapters {path} has no adapter_config.json. A whole model goes after --model.")
        if any(other.name == label for other in adapters):
            raise UsageError("Each of several adapters needs a name of its own, as in --adapters a=DIR b=DIR.")
        adapters.append(Adapter(label, folder))
    return flags, adapters


def with_recorded(flags: F, adapter: Adapter | None, quantized: bool = True) -> F:
    """Fills in the flags that were not given with their values from training."""
    recorded, names = recorded_args(flags, adapter), [*_PROMPT_FLAGS, "torch_dtype"]
    if adapter:
        names += (*BASE_MODEL_FLAGS, *_QUANTIZATION_FLAGS) if quantized else BASE_MODEL_FLAGS
        recorded["model"] = recorded.get("model") or adapter.config.get("base_model_name_or_path")
        if flags.model:  # The recorded revision and hub belong to the recorded model.
            recorded |= {"model_revision": None, "use_hf": None}
        elif not recorded["model"]:
            raise UsageError(f"The adapter in {adapter.folder} does not name its base model. Add --model.")
        elif recorded["model"].startswith("/") and not Path(recorded["model"]).exists():
            raise UsageError(f"The adapter's base model {recorded['model']} is not there. Give its place with --model.")
        if "swift_version" in recorded:  # ms-swift records false by default, so that value is not a choice.
            recorded["use_hf"] = recorded.get("use_hf") or None
    values = _TRAINING_DEFAULTS | {name: recorded[name] for name in names if recorded.get(name) not in (None, [], {})}
    given = flags.given - {name for name in ("model", "new_special_tokens") if not getattr(flags, name)}
    return flags.filled_in(**{name: values[name] for name in values.keys() - given if hasattr(flags, name)})


def recorded_args(flags: TrainedFlags, adapter: Adapter | None) -> dict[str, Any]:
    """Returns the checkpoint's `args.json`, or nothing if it has none or `--load_args` is false."""
    path = (adapter.folder if adapter else Path(flags.model).expanduser()) / "args.json"
    return read_json(path) if flags.load_args and path.is_file() else {}


def source_for(flags: TrainedFlags, adapter: Adapter | None, with_weights: bool = True) -> ModelSource:
    """Prefers an adapter's own tokenizer, which has the chat template, the tokens and the image limits of training."""
    source = find_model(flags.settings(SourceSettings), with_weights)
    if adapter and (adapter.folder / "tokenizer_config.json").is_file():
        source = replace(source, tokenizer_folder=adapter.folder)
    kind = _kind(flags, adapter, source)
    if kind.is_reward_model and not isinstance(flags, ServingFlags):
        return replace(source, scores=bool(adapter))
    spec = _spec(flags, adapter, source, kind)
    if spec and spec.task_type == "seq_cls" and (problem_type := getattr(flags, "problem_type", None)):
        spec = replace(spec, problem_type=problem_type)
    return replace(source, scores=kind.is_reward_model and kind.task_type != "embedding", pooling=spec)


def kind_of(flags: TrainedFlags, adapter: Adapter | None) -> ModelKind:
    return _kind(flags, adapter, find_model(flags.settings(SourceSettings), with_weights=False))


def _kind(flags: TrainedFlags, adapter: Adapter | None, source: ModelSource) -> ModelKind:
    is_named = flags.task_type != "causal_lm" or (isinstance(flags, ServingFlags) and "task_type" in flags.given)
    return ModelKind.of(source.folder, adapter, recorded_args(flags, adapter), flags.task_type if is_named else None)


def _spec(flags: TrainedFlags, adapter: Adapter | None, source: ModelSource, kind: ModelKind) -> PoolingSpec | None:
    if kind.task_type == "causal_lm":
        return None
    chat = getattr(flags, "use_chat_template", None) if "use_chat_template" in flags.given else None
    if kind.saved and chat is None:
        return kind.saved
    yes, no = (os.environ.get(f"GENERATIVE_RERANKER_{side}_TOKEN") for side in ("POSITIVE", "NEGATIVE"))
    answers = (yes or "yes", no or "no") if (yes or no) and not kind.saved else None
    spec = find_spec(source, kind.task_type, adapter.folder if adapter else None, chat, answers)
    if kind.task_type != "seq_cls" or not kind.outputs or len(spec.class_names) == kind.outputs:
        return spec
    usual: ProblemType = "regression" if kind.outputs == 1 else "single_label_classification"
    names = tuple(f"LABEL_{index}" for index in range(kind.outputs))
    trained: ProblemType | None = recorded_args(flags, adapter).get("problem_type")
    return replace(spec, class_names=names, problem_type=trained or usual)


def _checkpoint_in(given: str, flag: str) -> Path:
    """A run folder stands for its newest checkpoint."""
    folder = Path(given).expanduser().absolute()
    if not folder.is_dir():
        raise UsageError(f"--{flag} {given}: there is no such folder.")
    is_checkpoint = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    return folder if is_checkpoint else latest.find_in(folder) or folder
