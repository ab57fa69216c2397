"""Downloads from Hugging Face and ModelScope, and uploads to them. No other module contacts a hub."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from swift.config.errors import SwiftError, UsageError, first_line
from swift.config.values import convert

PREFIXES = ("hf::", "ms::")
ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DENIED = (401, 403)
_PASSING = (408, 429)  # These statuses, like all from 500 on, may not come again.
_PAUSES_BEFORE_RETRIES = (0.5, 1, 2, 4, 8)
_SECONDS_FOR_A_PART = 120
_NEEDS_MODELSCOPE = "ModelScope needs `pip install 'swift-lockstep[modelscope]'`."


@dataclass(frozen=True, kw_only=True)
class HubSettings:
    use_hf: bool | None = None
    hub_token: str | None = field(default=None, repr=False)


class FilePart(NamedTuple):
    data: bytes
    file_size: int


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

    def read(self, name: str, start: int, stop: int) -> FilePart | None:
        """Reads bytes of a file on Hugging Face, with retries. Returns None if the server sends only whole files."""
        pauses, tries = iter(_PAUSES_BEFORE_RETRIES), 0
        while True:
            try:
                return self._read_once(name, start, stop)
            except Exception as error:  # A hub's errors share no base class with its HTTP client's.
                status, tries = _status(error) or 500, tries + 1
                may_pass = status >= 500 or status in _PASSING
                if not may_pass or (pause := next(pauses, None)) is None:
                    cause = (
                        f"status {status}" if _status(error) else first_line(error).replace(self.token or "\0", "...")
                    )
                    when = f", in {tries} tries" if tries > 1 else ""
                    message = f"{self.id}/{name}: Hugging Face did not send it from byte {start:,} on{when}: {cause}"
                    advice = " Set HF_TOKEN to a token that may read it." if status in _DENIED else ""
                    raise (SwiftError if may_pass else UsageError)(f"{message.rstrip('.')}.{advice}") from None
                time.sleep(pause)

    def _read_once(self, name: str, start: int, stop: int) -> FilePart | None:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self.id, name, repo_type=self.kind, revision=self.revision)
        headers = build_hf_headers(token=self.token) | {
            "Range": f"bytes={start}-{stop - 1}",
            "Accept-Encoding": "identity",
        }
        deadline, timeout, data = time.monotonic() + _SECONDS_FOR_A_PART, constants.HF_HUB_DOWNLOAD_TIMEOUT, bytearray()
        with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
            if response.status_code == 416:  # The file ends before `start`.
                return FilePart(b"", 0)
            response.raise_for_status()
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            if response.status_code != 206 or not size.isdecimal():
                return None
            for piece in response.iter_bytes():
                data += piece
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{stop - start:,} bytes take over {_SECONDS_FOR_A_PART} s")
        if len(data) != min(stop, int(size)) - start:
            raise OSError(f"it sent {len(data):,} bytes of {stop - start:,}")
        return FilePart(bytes(data), int(size))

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
            raise UsageError(f"{self.id}: {_NEEDS_MODELSCOPE}") from None
        except Exception as error:  # A hub's errors share no base class with its HTTP client's.
            cause = first_line(error).replace(self.token or "\0", "...").rstrip(".")
            raise UsageError(
                f"{self.id} is not a local {'folder' if self.kind == 'model' else 'file'}, and {hub} did not provide "
                f"it: {cause}. For the other hub, set --use_hf {other}."
            ) from None


@dataclass(frozen=True)
class Destination:
    """A model repository to upload to. The hubs' clients may wait for ever, so callers must watch these calls."""

    repository: Repository
    private: bool = False

    def create(self) -> Self:
        """Creates the repository unless it exists, checks that it may be written, and returns it with its full id."""
        with self._reporting_errors(UsageError):
            create = self._create_on_modelscope if self.repository.on_modelscope else self._create_on_hugging_face
            full_id, is_public = create()
        if self.private and is_public:
            raise UsageError(f"{full_id} exists and is public. Make it private, or give another --hub_model_id.")
        return replace(self, repository=replace(self.repository, id=full_id))

    def upload(self, folder: Path, message: str, replaces: Sequence[str]) -> str:
        """Returns the model's address. On Hugging Face, the same commit deletes other files that match `replaces`."""
        target = self.repository
        with self._reporting_errors(SwiftError):
            api = self._client()
            if target.on_modelscope:
                api.upload_folder(target.id, "model", folder, commit_message=message, revision=target.revision)
                return f"{target.id} on ModelScope"
            from huggingface_hub import CommitOperationAdd, CommitOperationDelete

            names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
            others = [name for name in target.listing() or () if name not in names and "/" not in name]
            changes: list[Any] = [
                CommitOperationDelete(name) for name in others if any(map(Path(name).match, replaces))
            ]
            changes += [CommitOperationAdd(name, folder / name) for name in names]
            api.create_commit(target.id, changes, commit_message=message, revision=target.revision)
            return f"{api.endpoint}/{target.id}"

    def _create_on_hugging_face(self) -> tuple[str, bool]:
        from huggingface_hub.errors import HfHubHTTPError

        api = self._client()
        full_id = api.create_repo(self.repository.id, private=self.private or None, exist_ok=True).repo_id
        try:
            api.auth_check(full_id, write=True)
        except HfHubHTTPError as error:
            if _status(error) in _DENIED:  # A mirror may lack this route.
                raise
        if self.repository.revision:
            api.create_branch(full_id, branch=self.repository.revision, exist_ok=True)
        with suppress(HfHubHTTPError):
            return full_id, self.private and api.model_info(full_id).private is False
        return full_id, False

    def _create_on_modelscope(self) -> tuple[str, bool]:
        api, name = self._client(), self.repository.id
        user = api.whoami().username
        full_id = name if "/" in name else f"{user}/{name}"
        if api.repo_exists(full_id, "model"):
            return full_id, self.private and not api.get_repo(full_id, "model").private
        api.create_repo(full_id, "model", visibility="private" if self.private else "public")
        return full_id, False

    def _client(self) -> Any:
        """Neither client logs in, which would store the token."""
        if self.repository.on_modelscope:
            from modelscope_hub import HubApi

            return HubApi(token=self.repository.token)
        from huggingface_hub import HfApi

        return HfApi(token=self.repository.token)

    @contextmanager
    def _reporting_errors(self, kind: type[SwiftError]) -> Iterator[None]:
        from huggingface_hub import get_token

        on_modelscope = self.repository.on_modelscope
        hub, variable = ("ModelScope", "MODELSCOPE_API_TOKEN") if on_modelscope else ("Hugging Face", "HF_TOKEN")
        try:
            yield
        except ModuleNotFoundError:
            raise UsageError(f"{self.repository.id}: {_NEEDS_MODELSCOPE}") from None
        except Exception as error:  # A hub's errors share no base class with its HTTP client's.
            cause = getattr(error, "server_message", None) or first_line(error)
            tokens = (self.repository.token, os.environ.get(variable), None if on_modelscope else get_token())
            for secret in " ".join(filter(None, tokens)).split():
                cause = cause.replace(secret, "...")
            advice = f" Set {variable} to a token that may write there." if _status(error) in _DENIED else ""
            raise kind(f"Cannot upload to {self.repository.id} on {hub}: {cause.rstrip('.')}.{advice}") from None


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", error), "status_code", None) or getattr(error, "status_code", None)
