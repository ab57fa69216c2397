"""`swift export --merge_lora`: an adapter and its base model as one folder."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from swift.config.errors import UsageError
from swift.config.export.arguments import PROMPT_FLAGS, ExportArguments
from swift.config.infer import TrainedFlags
from swift.llm.infer.trained import Adapter, weights_identity
from swift.pipelines.export.folder import whole_folder
from swift.pipelines.export.trained_model import TrainedModel
from swift.pipelines.recorded_flags import with_recorded
from swift.pipelines.terminal import Terminal
from swift.system.files import read_json


def merged_copy(flags: TrainedFlags, adapter: Adapter, terminal: Terminal) -> Path:
    """Returns the merged folder. An earlier one is reused if it was made from the same weights."""
    names = [field.name for field in fields(TrainedFlags) if not field.name.startswith("quant_")]
    args = ExportArguments(**{name: getattr(flags, name) for name in names})
    model = TrainedModel(with_recorded(args, adapter, quantized=False), adapter)
    target = model.target("merged")
    with suppress(UsageError):
        if read_json(target / "args.json").get("merged_from") == _origin(model, adapter):
            return target
    if target.exists():
        raise UsageError(f"{target} was merged from other weights, or in another precision. Move it away.")
    return merge(model, terminal)


def merge(model: TrainedModel, terminal: Terminal) -> Path:
    if not model.adapter:
        raise UsageError("--merge_lora needs one adapter. Give its folder with --adapters.")
    target, dtype = model.checked_target("merged"), model.args.torch_dtype
    origin = _origin(model, model.adapter)
    with whole_folder(target) as draft, terminal.divert(Path(os.devnull)):
        model.write_weights(draft)
        notices = model.write_prompting(draft)
        model.write_args(draft, merged_from=origin, torch_dtype=dtype)
    if not dtype and read_json(target / "config.json").get("dtype") in ("bfloat16", "float16"):
        terminal.notice("The merged weights are rounded to 16 bits, as the base's are. --torch_dtype float32 is exact.")
    for text in notices:
        terminal.notice(text)
    terminal.line("merged", str(target))
    return target


def _origin(model: TrainedModel, adapter: Adapter) -> str:
    args = model.args
    weights = [weights_identity(folder) for folder in (model.source().folder, adapter.folder)]
    prompting = [getattr(args, name) for name in PROMPT_FLAGS if name in args.given]
    facts = [*weights, args.torch_dtype, args.rope_scaling, *prompting]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
