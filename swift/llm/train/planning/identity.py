"""A job's identity: the flags that affect its weights, in a form that does not depend on how they were spelled."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from swift.config.train import TrainArguments
from swift.config.tuning import ADAPTER_FLAGS
from swift.config.values import number_from_text
from swift.llm.checkpoint.integrity import sampled_checksum
from swift.llm.data.readers.exported import ExportedFolder
from swift.llm.data.readers.sources import DataSource, File, HubFile
from swift.llm.data.readers.stalls import ReadingActivity, watched
from swift.llm.data.settings import DataSettings, ReaderSettings
from swift.llm.data.store.inputs import read_system_prompt
from swift.llm.model.loading.source import ModelSource, missing_file
from swift.llm.tasks.base import Task
from swift.system.text import without_secrets

Identity = dict[str, Any]  # It maps flags to JSON values. An unknowable one is left out, and matches any value.

_DIGEST = "sha256:"
_SAMPLED_FILES = 8
_BESIDE_THE_WEIGHTS = (
    *("config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("preprocessor_config.json", "processor_config.json"),
)


def identity_of(args: TrainArguments, task: Task[Any], source: ModelSource, adapter: Path | None) -> Identity:
    """Files count by their contents, so a job may move, and a path may come to hold another job's data."""
    overrides = source.overrides
    limits = asdict(args.media_limits)
    del limits["url_timeout"]
    identity = plain_flags(args) | {
        "task": task.name,
        "task_settings": _own_settings(task, args),
        "model": weights_digest(source.folder),
        "adapters": adapter and weights_digest(adapter),
        "dataset": data_digest(args),
        "system": None if args.system is None else _digest([read_system_prompt(args.system)]),
        "chat_template": overrides.chat_template and _digest([overrides.chat_template]),
        "new_special_tokens": list(overrides.new_tokens),
        "external_plugins": plugins_digest(overrides.plugins),
        "max_pixels": limits.pop("max_pixels"),
        "model_kwargs": limits,
    }
    del identity["model_revision"], identity["cached_dataset"]  # They are part of `model` and `dataset`.
    if missing_file(source.folder):  # A dry run downloads no weights.
        del identity["model"]
    return identity


def _own_settings(task: Task[Any], args: TrainArguments) -> str | None:
    """A task's fields that come from flags are in the identity already."""
    own = {name: value for name, value in vars(task).items() if not hasattr(args, name) or getattr(args, name) != value}
    return _digest([repr(own)]) if own else None


def plain_flags(args: TrainArguments) -> Identity:
    """Reads no file. Values that train alike are given one form."""
    values = {name: getattr(args, name) for name in args.affecting("tokens", "order", "batch", "weights")}
    scheduler_options = args.lr_scheduler_kwargs or {}
    values |= {
        "learning_rate": args.peak_learning_rate,
        "optim": args.optim.removesuffix("_fused"),
        "lr_scheduler_kwargs": {name: number_from_text(value) for name, value in scheduler_options.items()},
        "target_modules": sorted({*args.target_modules}),
        "modules_to_save": sorted({*args.modules_to_save}),
        "quant_method": args.bits and "bnb",
        "quant_bits": args.bits,
        "rope_scaling": args.rope_scaling or None,
        "loss_scale": args.settings(DataSettings).loss_scale,
        "is_binary_loss_scale": bool(args.is_binary_loss_scale),
        "split_dataset_ratio": 0.0 if args.validation_specs else args.split_dataset_ratio,
        "streaming": args.streaming and args.max_steps > 0,
        "packing_length": (args.packing_length or args.max_length) if args.packing else None,
        **{f"freeze_{part}": part in args.frozen_parts for part in ("llm", "vit", "aligner")},
    }
    if args.tuner_type == "full":
        values |= dict.fromkeys(ADAPTER_FLAGS)
    return dict(json.loads(json.dumps(without_secrets(values), default=str)))


def differing(ours: Identity, theirs: Identity) -> list[str]:
    return [name for name, value in ours.items() if theirs.get(name, value) != value]


def describe(name: str, theirs: Any) -> str:
    if name == "task":
        return f"it was trained by {theirs}"
    if name == "task_settings":
        return "its task had other settings"
    if isinstance(theirs, str) and theirs.startswith(_DIGEST):
        return f"--{name} had other contents"
    return f"--{name} was {'unset' if theirs is None else json.dumps(theirs, ensure_ascii=False)}"


def weights_digest(folder: Path) -> str:
    """Hashes a model or an adapter. Large weight files are sampled, so that this takes no time."""
    weights = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*_model*.bin"))
    others = [path for name in _BESIDE_THE_WEIGHTS if (path := folder / name).is_file()]
    return _digest([*map(_sampled, weights), *map(_hashed, others)])


def plugins_digest(plugins: Iterable[Path]) -> str | None:
    hashes = [_hashed(path) for path in plugins]
    return _digest(hashes) if hashes else None


def data_digest(args: TrainArguments, samples_every_file: bool = False) -> str:
    """Most of a stream's files count by their size alone, so that step 1 does not wait longer for more of them."""
    return _digest(_data_facts(spec, args, samples_every_file or not args.streams) for spec in args.train_specs)


def _data_facts(spec: str, args: TrainArguments, reads_all: bool) -> object:
    source = DataSource.parse(spec, args.settings(ReaderSettings))
    stride = 1 if reads_all else math.ceil(len(source.files) / _SAMPLED_FILES)
    return source.sample, [
        file.stat().st_size if index % stride and isinstance(file, Path) else _file_facts(file, args)
        for index, file in enumerate(source.files)
    ]


def _file_facts(file: File, args: TrainArguments) -> object:
    if isinstance(file, ExportedFolder):
        return file.manifest.files
    if args.streams:  # A stream is neither downloaded nor read to its end.
        if isinstance(file, HubFile):
            return file.repository.id, file.name
        return watched(partial(_sampled, file), ReadingActivity(str(file)), args.stall_timeout)
    return _hashed(file.fetch() if isinstance(file, HubFile) else file)


def _hashed(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sampled(path: Path) -> tuple[int, int]:
    return path.stat().st_size, sampled_checksum(path)


def _digest(facts: Iterable[object]) -> str:
    return _DIGEST + hashlib.sha256(json.dumps(list(facts)).encode()).hexdigest()
