"""Runs llama.cpp's converter, and its quantizer for the types that the converter does not write."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from swift.config.errors import SwiftError, UsageError
from swift.system.watched_call import watched_call

_CONVERTER, _QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
_CONVERTED_TYPES = ("f32", "f16", "bf16", "q8_0")
_INSTALL = {
    _CONVERTER: "`git clone https://github.com/ggml-org/llama.cpp`, and add --llama_cpp llama.cpp",
    _QUANTIZER: "`conda install -c conda-forge llama.cpp`, in another environment than Ollama's; q8_0 needs none",
}
_STALL_SECONDS = 600.0


@dataclass(frozen=True)
class LlamaCpp:
    gguf_type: str
    converter: Path
    quantizer: Path | None

    @classmethod
    def find(cls, folder: str | None, gguf_type: str, reason: str) -> Self:
        """`reason` says why the tools are needed, should some be missing."""
        own = [Path(folder).expanduser() / part for part in ("", "bin", "build/bin")] if folder else []
        if own and not own[0].is_dir():
            raise UsageError(f"--llama_cpp {folder}: there is no such folder.")
        places = [*own, *map(Path, os.get_exec_path())]
        converter = next((place / _CONVERTER for place in places if (place / _CONVERTER).is_file()), None)
        tools = {_CONVERTER: converter}
        if gguf_type not in _CONVERTED_TYPES:
            found = shutil.which(_QUANTIZER, path=os.pathsep.join(map(str, places)))
            tools[_QUANTIZER] = Path(found) if found else None
        missing = [f"{name}: {_INSTALL[name]}" for name, path in tools.items() if not path]
        if not (find_spec("gguf") and find_spec("sentencepiece")):
            missing.append("Python packages: `pip install 'swift-lockstep[gguf]'`")
        if missing or not converter:
            raise UsageError("\n  ".join([f"{reason} needs llama.cpp's tools. These are missing:", *missing]))
        return cls(gguf_type, converter, tools.get(_QUANTIZER))

    def check(self, folder: Path) -> None:
        """Converts only the config and the tokenizer, which is where a model that llama.cpp lacks is refused."""
        try:
            _run(sys.executable, self.converter, folder, "--vocab-only", "--outfile", folder / "vocabulary.gguf")
        except SwiftError as error:
            raise UsageError(f"This model cannot be converted to GGUF. {error}") from None
        (folder / "vocabulary.gguf").unlink()

    def convert(self, folder: Path, file: Path, name: str) -> None:
        """Deletes the weights in `folder` once they are converted, so that the disk never holds three copies."""
        converted, kind = (folder / "whole.gguf", "f16") if self.quantizer else (file, self.gguf_type)
        _run(sys.executable, self.converter, folder, "--outtype", kind, "--outfile", converted, f"--model-name={name}")
        for path in folder.glob("*.safetensors"):
            path.unlink()
        if self.quantizer:
            _run(self.quantizer, converted, file, self.gguf_type)


def _run(*words: str | Path) -> None:
    name = Path(words[1] if words[0] == sys.executable else words[0]).name
    run = partial(subprocess.run, words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if (result := watched_call(name, run, _STALL_SECONDS)).returncode:
        lines = "".join(f"\n  {line[-200:]}" for line in result.stdout.strip().splitlines()[-3:])
        raise SwiftError(f"{name} ended with exit code {result.returncode}:{lines}")
