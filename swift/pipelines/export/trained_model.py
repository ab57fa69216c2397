"""What an export reads: an adapter on its base model, a full checkpoint or a plain model, and how it is prompted."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from swift.config.errors import UsageError
from swift.config.export.arguments import PROMPT_FLAGS, ExportArguments
from swift.llm.data.chat.renderer import Renderer, chosen_tool_format
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.store.inputs import read_system_prompt
from swift.llm.infer.standalone import PromptDefaults
from swift.llm.infer.trained import Adapter, template_variables
from swift.llm.model.config import quantized_by
from swift.llm.model.loading.pooling_files import write_spec
from swift.llm.model.loading.preprocessor import GENERATION_CONFIG, Preprocessor
from swift.llm.model.loading.source import ModelSource, missing_file
from swift.pipelines.export.folder import check_target, scratch_folder
from swift.pipelines.export.older_readers import spell_out_rope
from swift.pipelines.recorded_flags import find_adapters, recorded_args, source_for, with_recorded
from swift.pipelines.terminal import Terminal
from swift.system.files import read_json, write_json
from swift.system.text import without_secrets

_RAW_TEXT = "The model was trained on raw text. In other programs, prompt it with no chat template."


@dataclass(frozen=True)
class TrainedModel:
    args: ExportArguments  # The flags, completed from the checkpoint's args.json.
    adapter: Adapter | None

    @classmethod
    def of(cls, given: ExportArguments, needs_base: bool = True) -> Self:
        args, adapters = find_adapters(given)
        if len(adapters) > 1:
            raise UsageError("An export takes one adapter. Give its folder with --adapters.")
        adapter = adapters[0] if adapters else None
        return cls(with_recorded(args, adapter, quantized=False) if needs_base else args, adapter)

    @property
    def checkpoint(self) -> Path | None:
        """The folder that the user named, or None for a hub's model."""
        folder = self.adapter.folder if self.adapter else Path(self.args.model).expanduser()
        return folder.resolve() if folder.is_dir() else None

    @property
    def recorded(self) -> dict[str, Any]:
        return recorded_args(self.args, self.adapter)

    def as_it_is(self) -> Path:
        """Returns the adapter's or the model's own folder, once it is known to hold weights."""
        if not self.checkpoint:
            return self.source().folder
        if not any(any(self.checkpoint.glob(pattern)) for pattern in ("*.safetensors", "*model*.bin", "*.gguf")):
            raise UsageError(f"{self.checkpoint} holds no weights.")
        if (self.checkpoint / "config.json").exists() and (missing := missing_file(self.checkpoint)):
            raise UsageError(f"{self.checkpoint} is not a whole model: {missing} is missing.")
        return self.checkpoint

    def source(self, with_weights: bool = True) -> ModelSource:
        """The base model, with the adapter's tokenizer. Without weights, only small files are downloaded."""
        return source_for(self.args, self.adapter, with_weights)

    def target(self, suffix: str) -> Path:
        """Returns `--output_dir`, or else `<checkpoint>-<suffix>`."""
        stem = self.checkpoint or self.args.model.rpartition("/")[2]
        return Path(self.args.output_dir or f"{stem}-{suffix}").expanduser().resolve()

    def checked_target(self, suffix: str) -> Path:
        inputs = [Path(self.args.model).expanduser(), *([self.adapter.folder] if self.adapter else [])]
        check_target(target := self.target(suffix), self.args.exist_ok, [path for path in inputs if path.is_dir()])
        return target

    @contextmanager
    def merged(self, target: Path, terminal: Terminal) -> Iterator[ModelSource]:
        """Yields a whole model to load. An adapter is merged into a scratch folder beside `target`.

        The chat template is the model's own, so rows are rendered as in training.
        """
        source = self.source()
        if not self.adapter:
            yield source
            return
        with scratch_folder(target) as folder:
            with terminal.divert(Path(os.devnull)):
                self.write_weights(folder)
                self.preprocessor().files.save_pretrained(folder)
                write_json(folder / GENERATION_CONFIG, self.preprocessor().generation_config(source.folder, ())[0])
            yield ModelSource(
                source.name, folder, source.trust_remote_code, scores=source.scores, pooling=source.pooling
            )

    def check_unquantized(self) -> None:
        if quantized_by((source := self.source(with_weights=False)).config()):
            raise UsageError(
                f"{source.name} is quantized, and cannot be merged or converted. Give its original as --model."
            )

    def write_weights(self, folder: Path) -> None:
        """Writes the merged weights, their config, and the model's own code."""
        import torch

        from swift.llm.model.adapters.merge import Merger  # These are slow to import.
        from swift.pipelines.export.plain_weights import copy_weights

        self.check_unquantized()
        source, dtype = self.source(), getattr(torch, self.args.torch_dtype) if self.args.torch_dtype else None
        if self.adapter:
            Merger(source, self.adapter.folder, dtype).write(folder, self.args.shard_bytes)
        else:
            copy_weights(source, folder, dtype)
        spell_out_rope(folder)
        for path in source.folder.glob("*.py"):
            shutil.copyfile(path, folder / path.name)

    def write_prompting(self, folder: Path) -> list[str]:
        """Writes the tokenizer and the stop tokens. Returns notices about the prompting that they cannot express."""
        preprocessor = self.preprocessor()
        if spec := self.source(with_weights=False).pooling:
            preprocessor.files.save_pretrained(folder)
            spec = spec.with_system(read_system_prompt(self.args.system))
            write_spec(spec, preprocessor.config, folder, preprocessor.files)
            return []
        stops: tuple[str, ...] = ()
        notices = [_RAW_TEXT]
        if self.args.use_chat_template:
            defaults = self.prompt_defaults(preprocessor)
            stops, notices = defaults.renderer.template.stops.tokens, defaults.write_into(preprocessor)
        elif system := read_system_prompt(self.args.system):
            notices.append(f"Begin each text with the training's system prompt: {system!r}")
        preprocessor.files.save_pretrained(folder)
        settings, _ = preprocessor.generation_config(self.source(with_weights=False).folder, stops)
        write_json(folder / GENERATION_CONFIG, settings)
        return notices

    def prompt_defaults(self, preprocessor: Preprocessor) -> PromptDefaults:
        args, template = self.args, ChatTemplate(preprocessor.tokenizer, vision=preprocessor.vision)
        tool_format = chosen_tool_format(args.agent_template, template)
        renderer = Renderer(template, raw=not args.use_chat_template, tool_format=tool_format)
        return PromptDefaults(renderer, read_system_prompt(args.system), template_variables(self.recorded, template))

    def write_args(self, folder: Path, **own: Any) -> None:
        """Hands the checkpoint's `args.json` on, so that `swift infer` prompts the export as training did."""
        path = self.checkpoint and self.checkpoint / "args.json"
        recorded = read_json(path) if path and path.is_file() else {}
        given = {name: getattr(self.args, name) for name in PROMPT_FLAGS if name in self.args.given}
        if "system" in given:  # The flag may name a file, which other machines lack.
            given["system"] = read_system_prompt(self.args.system)
        if values := without_secrets(recorded) | given | own:
            write_json(folder / "args.json", values)

    def preprocessor(self) -> Preprocessor:
        source = self.source(with_weights=False)
        chats = source.pooling.chat if source.pooling else self.args.use_chat_template
        return Preprocessor.of(source, self.args.media_limits, chats)
