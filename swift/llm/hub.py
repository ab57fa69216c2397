"""Downloads from Hugging Face and ModelScope. No other module contacts a hub."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from swift.config.errors import UsageError, first_line
from swift.config.values import convert

PREFIXES = ("hf::", "ms::")
ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True, kw_only=True)
class HubSettings:
    use_hf: bool | None = None
    hub_token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Repository:
    id: str
    kind: Literal["model", "dataset"]
    on_modelscope: bool = False
    revision: str | None = None
    token: str | None = field(default=None, repr=False)

    @classmethod
    def named(cls, name: str, kind: Literal["model", "dataset"], hub: HubSettings, revision: str | None = None) -> Self:
        """An `hf::` or `ms::` prefix wins over `--use_hf`, which wins over the variable USE_HF."""
        if name.startswith(PREFIXES):
            return cls(name[4:], kind, name.startswith("ms::"), revision, hub.hub_token)
        try:
            use_hf = convert(os.environ.get("USE_HF") or True, bool) if hub.use_hf is None else hub.use_hf
        except ValueError:
            raise UsageError(f"USE_HF takes 1 or 0, not {os.environ['USE_HF']!r}.") from None
        return cls(name, kind, not use_hf, revision, hub.hub_token)

    def cached(self, name: str) -> Path | None:
        """Returns the folder of an earlier download that has this file, without contacting the hub."""
        if self.on_modelscope:
            return None
        from huggingface_hub import try_to_load_from_cache

        with self._reporting_errors():
            found = try_to_load_from_cache(self.id, name, revision=self.revision, repo_type=self.kind)
        return Path(found).parent if isinstance(found, str) else None

    def download(self, patterns: Sequence[str] | None = None) -> Path:
        """Downloads the matching files, and returns their folder."""
        with self._reporting_errors():
            if self.on_modelscope:
                from modelscope import snapshot_download
            else:
                from huggingface_hub import snapshot_download
            wanted = None if patterns is None else list(patterns)
            options = {"revision": self.revision, "token": self.token, "allow_patterns": wanted}
            return Path(snapshot_download(repo_id=self.id, repo_type=self.kind, ignore_patterns=["onnx/*"], **options))

    def listing(self) -> list[str] | None:
        """Returns the names of all files, or None if they cannot be had without a download."""
        if not self.on_modelscope:
            from huggingface_hub import list_repo_files

            with suppress(Exception):  # `download` then uses the cache, or reports the cause.
                return list_repo_files(self.id, revision=self.revision, repo_type=self.kind, token=self.token)
        return None

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        hub, other = ("ModelScope", "true") if self.on_modelscope else ("Hugging Face", "false")
        try:
            yield
        except ModuleNotFoundError:
            raise UsageError(f"{self.id}: ModelScope needs `pip install 'swift-lockstep[modelscope]'`.") from None
        except Exception as error:  # A hub's errors share no base class with its HTTP client's.
            cause = first_line(error).replace(self.token or "\0", "...").rstrip(".")
            raise UsageError(
                f"{self.id} is not a local {'folder' if self.kind == 'model' else 'file'}, and {hub} did not provide "
                f"it: {cause}. For the other hub, set --use_hf {other}."
            ) from None
