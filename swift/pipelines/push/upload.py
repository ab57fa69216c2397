"""Checks a hub's access before any work, and afterwards uploads the files that a model needs, and no others."""

import re
import shlex
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from rich.filesize import decimal

from swift.config.choices import TEMPLATE_VARIABLES
from swift.config.errors import SwiftError, UsageError
from swift.config.export.hub import PushFlags
from swift.llm.hub import Destination, HubSettings, Repository
from swift.pipelines.push.model_card import SETTINGS, model_card
from swift.pipelines.recorded_flags import RESTORED_FLAGS
from swift.pipelines.terminal import Terminal
from swift.system.files import read_json, write_json
from swift.system.text import without_secrets
from swift.system.watched_call import watched_call

_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# Left in the repository by an earlier upload, these would be loaded in place of the new weights.
_WEIGHTS = ("*model*.safetensors", "vit.safetensors", "*_model*.bin", "*.index.json", "adapter_config.json")
_MODEL_FILES = (
    *_WEIGHTS,
    *("*.gguf", "Modelfile", "config.json", "generation_config.json", "*processor_config.json", "recipe.yaml"),
    *("tokenizer*", "*.model", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt", "*_tokens*.json"),
    *("chat_template.*", "quantiz*_config.json", "configuration.json", "LICENSE*", "NOTICE*"),
    *("pooling.json", "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
)
_PUBLIC_ARGS = (*RESTORED_FLAGS, *SETTINGS, TEMPLATE_VARIABLES, "swift_version")
_PEFT_PLACEHOLDER = "[More Information Needed]"


@dataclass(frozen=True)
class Uploader:
    flags: PushFlags
    destination: Destination

    @classmethod
    def checked(cls, flags: PushFlags) -> Self | None:
        """Creates the repository, which shows that the token works. Returns None without `--push_to_hub`."""
        if not flags.push_to_hub:
            return None
        repository = Repository.named(str(flags.hub_model_id), "model", flags.settings(HubSettings), flags.hub_revision)
        if not _ID.fullmatch(repository.id):
            raise UsageError(f"--hub_model_id takes OWNER/NAME or NAME, not {flags.hub_model_id!r}.")
        repository = replace(repository, token=(repository.token or "").strip() or None)
        create = Destination(repository, flags.hub_private_repo).create
        return cls(flags, watched_call(f"The check of access to {repository.id}", create, flags.hub_timeout))

    def push(self, folder: Path, terminal: Terminal, checkpoint: Path | None = None) -> None:
        """`checkpoint` is what an export was made from, whose scores go on the card. Neither folder is changed."""
        files, name = _model_files(folder), self.destination.repository.id
        sent = {"args.json", "README.md", *(Path(file).parts[0] for file in files)}
        if left := sorted({path.name for path in folder.iterdir()} - sent):
            terminal.line("not sent", ", ".join(left[:8]) + (f" and {len(left) - 8} more" if left[8:] else ""))
        terminal.line("uploading", f"{decimal(sum((folder / file).stat().st_size for file in files))} to {name}")
        replaces = _WEIGHTS if any(file.endswith((".safetensors", ".bin")) for file in files) else ()
        with tempfile.TemporaryDirectory() as scratch:
            _stage(folder, files, Path(scratch), name, checkpoint or folder)
            upload = partial(self.destination.upload, Path(scratch), self.flags.commit_message, replaces)
            try:
                terminal.line("uploaded", watched_call(f"The upload to {name}", upload, self.flags.hub_timeout))
            except SwiftError as error:
                raise SwiftError(f"{error} Nothing is lost. To try again: {self._command(folder)}") from None

    def _command(self, folder: Path) -> str:
        repository = self.destination.repository
        words = [
            "swift",
            "export",
            "--adapters" if (folder / "adapter_config.json").exists() else "--model",
            str(folder),
        ]
        words += ["--push_to_hub", "true", "--hub_model_id", repository.id]
        words += ["--use_hf", str(not repository.on_modelscope).lower()]
        for name in self.flags.changed("hub_private_repo", "hub_revision", "commit_message"):
            words += [f"--{name}", str(getattr(self.flags, name))]
        return shlex.join(words) + (" --hub_token TOKEN" if repository.token else "")


def _model_files(folder: Path) -> list[str]:
    """A list of what goes up keeps out optimizer state, rows, answers and whatever else the user keeps there."""
    configs = [path for path in folder.glob("*config.json") if path.is_file()]
    patterns = (*_MODEL_FILES, "*.py") if any("auto_map" in read_json(path) for path in configs) else _MODEL_FILES
    files = [path for path in folder.iterdir() if any(map(path.match, patterns)) and not path.name.startswith(".")]
    files += folder.glob("additional_chat_templates/*.jinja")
    if (folder / "modules.json").is_file():  # sentence-transformers keeps each later module in a numbered folder.
        files += (path for name in ("config.json", "model.safetensors") for path in folder.glob(f"[0-9]_[A-Z]*/{name}"))
    return sorted(str(path.relative_to(folder)) for path in files if path.is_file())


def _stage(folder: Path, files: list[str], stage: Path, name: str, checkpoint: Path) -> None:
    for file in files:
        (stage / file).parent.mkdir(exist_ok=True)
        (stage / file).symlink_to((folder / file).resolve())
    recorded = without_secrets(read_json(folder / "args.json")) if (folder / "args.json").is_file() else {}
    if public := {key: recorded[key] for key in _PUBLIC_ARGS if key in recorded}:
        write_json(stage / "args.json", public)
    own = (folder / "README.md").read_bytes() if (folder / "README.md").is_file() else b""
    if not own or _PEFT_PLACEHOLDER.encode() in own:
        own = model_card(name, folder, public, checkpoint).encode(errors="replace")
    (stage / "README.md").write_bytes(own)
