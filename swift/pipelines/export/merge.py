"""`swift export --merge_lora`: an adapter and its base model as one folder, which is whole or absent."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from swift.config.data import ReadingFlags
from swift.config.errors import UsageError
from swift.config.export.arguments import ExportArguments
from swift.config.infer import TrainedFlags
from swift.llm.checkpoint.run_folder import check_writable
from swift.llm.data.chat.renderer import Renderer, chosen_tool_format
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.store.inputs import read_system_prompt
from swift.llm.infer.standalone import PromptDefaults
from swift.llm.infer.trained import Adapter, template_variables, weights_identity
from swift.llm.model.config import quantized_by
from swift.llm.model.loading.preprocessor import GENERATION_CONFIG, Preprocessor
from swift.llm.model.loading.source import ModelSource
from swift.pipelines.recorded_flags import source_for, with_recorded
from swift.pipelines.terminal import Terminal
from swift.system.files import cannot_write, draft_folder, read_json, sync, write_json
from swift.system.text import without_secrets

_MODEL_FILES = (
    "*.safetensors",
    "*.index.json",
    "pytorch_model*.bin",
    "*_config.json",
    "tokenizer.*",
    "chat_template.*",
)
_PROMPT_FLAGS = ("system", "use_chat_template", "agent_template")
_RAW_TEXT = "The model was trained on raw text. In other programs, prompt it with no chat template."


def merged_copy(flags: TrainedFlags, adapter: Adapter, terminal: Terminal) -> Path:
    """Returns the merged folder. An earlier one is reused if it was made from the same weights."""
    names = [field.name for field in fields(TrainedFlags) if not field.name.startswith("quant_")]
    args = ExportArguments(**{name: getattr(flags, name) for name in names})
    target = _target(args, adapter)
    with suppress(UsageError):
        if read_json(target / "args.json").get("merged_from") == _origin(args, adapter):
            return target
    if target.exists():
        raise UsageError(f"{target} was merged from other weights, or in another precision. Move it away.")
    return merge(args, adapter, terminal)


def merge(given: ExportArguments, adapter: Adapter, terminal: Terminal) -> Path:
    args, target = with_recorded(given, adapter, quantized=False), _target(given, adapter)
    if target.exists() and not (target.is_dir() and (args.exist_ok or not any(target.iterdir()))):
        raise UsageError(f"{target} exists already. Move it, or export with another --output_dir or --exist_ok true.")
    if target.is_mount():
        raise UsageError(f"{target} is a mount point, which cannot be replaced in one go. Give a folder inside it.")
    check_writable(target.parent)
    source = source_for(args, adapter)
    if any(folder.resolve().is_relative_to(target) for folder in (source.folder, adapter.folder)):
        raise UsageError(f"{target} holds the adapter or its base model. Give another --output_dir.")
    recorded = read_json(adapter.folder / "args.json") if (adapter.folder / "args.json").is_file() else {}
    own = {"merged_from": _origin(given, adapter), "torch_dtype": args.torch_dtype}
    try:
        with draft_folder(target) as draft:
            with terminal.divert(Path(os.devnull)):
                _write_model(args, source, adapter, draft)
                notices = _write_prompting(args, source, recorded if args.load_args else {}, draft)
            write_json(draft / "args.json", without_secrets(recorded) | own)
            sync(*draft.iterdir(), draft)
            _move_into_place(draft, target)
    except (OSError, SafetensorError) as error:
        raise cannot_write(target, error) from None
    if not args.torch_dtype and read_json(target / "config.json").get("dtype") in ("bfloat16", "float16"):
        terminal.notice("The merged weights are rounded to 16 bits, as the base's are. --torch_dtype float32 is exact.")
    for text in notices:
        terminal.notice(text)
    terminal.line("merged", str(target))
    return target


def _write_model(args: ExportArguments, source: ModelSource, adapter: Adapter, folder: Path) -> None:
    import torch

    from swift.llm.model.adapters.merge import Merger  # This is slow to import.

    if quantized_by(source.config()):
        raise UsageError(f"{source.name} is quantized, and cannot be merged into. Give the original as --model.")
    dtype = getattr(torch, args.torch_dtype) if args.torch_dtype else None
    Merger(source, adapter.folder, dtype).write(folder, args.shard_bytes)
    for path in source.folder.glob("*.py"):
        shutil.copyfile(path, folder / path.name)


def _write_prompting(args: ExportArguments, source: ModelSource, recorded: dict[str, Any], folder: Path) -> list[str]:
    """Writes the tokenizer and the stop tokens. Returns notices about the prompting that they cannot express."""
    given = {name: recorded[name] for name in _PROMPT_FLAGS if recorded.get(name) is not None}
    reading = ReadingFlags(**given)
    preprocessor = Preprocessor.of(source, args.media_limits, chats=reading.use_chat_template)
    stops: tuple[str, ...] = ()
    notices = [_RAW_TEXT]
    if reading.use_chat_template:
        template = ChatTemplate(preprocessor.tokenizer, vision=preprocessor.vision)
        renderer = Renderer(template, tool_format=chosen_tool_format(reading.agent_template, template))
        defaults = PromptDefaults(renderer, read_system_prompt(reading.system), template_variables(recorded, template))
        stops, notices = template.stops.tokens, defaults.write_into(preprocessor)
    elif system := read_system_prompt(reading.system):
        notices.append(f"Begin each text with the training's system prompt: {system!r}")
    preprocessor.files.save_pretrained(folder)
    settings, _ = preprocessor.generation_config(source.folder, stops)
    write_json(folder / GENERATION_CONFIG, settings)
    return notices


def _move_into_place(draft: Path, target: Path) -> None:
    """An earlier model is replaced. Whatever else its folder holds is kept."""
    earlier = target.rename(draft.with_suffix(".replaced")) if target.exists() else None
    draft.rename(target)
    sync(target.parent)
    if earlier:
        for path in list(earlier.iterdir()):
            if not any(map(path.match, _MODEL_FILES)) and not (target / path.name).exists():
                path.rename(target / path.name)
        shutil.rmtree(earlier)


def _target(args: ExportArguments, adapter: Adapter) -> Path:
    return Path(args.output_dir or f"{adapter.folder.resolve()}-merged").expanduser().resolve()


def _origin(given: ExportArguments, adapter: Adapter) -> str:
    args = with_recorded(given, adapter, quantized=False)
    weights = [weights_identity(folder) for folder in (source_for(args, None).folder, adapter.folder)]
    facts = [*weights, args.torch_dtype, args.rope_scaling]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
