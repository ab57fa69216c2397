"""Makes every image and video a local file, once, so that ranks never wait on a network."""

import base64
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path
from urllib.parse import quote as escape
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.data.media_references import Media, MediaKind
from swift.system.files import replacing

MAX_DOWNLOAD_BYTES: dict[MediaKind, int] = {"image": 64 * 2**20, "video": 2**30}

_BASE64 = re.compile(r"[A-Za-z0-9+/_\s-]{48,}={0,2}")


@dataclass(frozen=True)
class MediaFiles:
    downloads: Path
    root: str | None = None  # This is the value of ROOT_IMAGE_DIR.
    timeout: float = 20.0
    reads_files: bool = True
    fetches_urls: bool = True

    def localize(self, media: Media, data_file: str) -> Media:
        kind: MediaKind = "image" if media.in_frames else media.kind
        return replace(media, sources=tuple(str(self._find(source, kind, data_file)) for source in media.sources))

    def _find(self, source: str, kind: MediaKind, data_file: str) -> Path:
        if source.lower().startswith(("http://", "https://")):
            if not self.fetches_urls:
                raise BadRowError(f"this server fetches no URLs (--allow_media_urls). Send the {kind} as a data: URL.")
            return self._store(source, self._download(source, MAX_DOWNLOAD_BYTES[kind]))
        if source.startswith("data:"):
            return self._store(source, _decode(source.partition(",")[2], kind))
        if not self.reads_files:
            if not _BASE64.fullmatch(source):
                raise BadRowError(f"this server reads no local files. Send the {kind} as a data: URL.")
            return self._store(source, _decode(source, kind))
        name = unquote(urlsplit(source).path) if source.startswith("file://") else os.path.expanduser(source)
        folders = list(dict.fromkeys(map(os.path.abspath, filter(None, [self.root, os.path.dirname(data_file), "."]))))
        for path in (os.path.join(folder, spelt) for spelt in (name, name.replace("\\", "/")) for folder in folders):
            if os.path.isfile(path):
                return Path(path)
            if os.path.exists(path):  # A pipe could block for ever.
                raise BadRowError(f"the {kind} {path!r} is a folder, a pipe or a device. Give the path of a file.")
        if _BASE64.fullmatch(source):
            return self._store(source, _decode(source, kind))
        looked = "" if os.path.isabs(name) else f" in {' or '.join(folders)}"
        raise BadRowError(f"there is no {kind} {name[:300]!r}{looked}. Fix the path, or set ROOT_IMAGE_DIR.")

    def _store(self, source: str, chunks: Iterable[bytes]) -> Path:
        path = self.downloads / hashlib.sha256(source.encode(errors="replace")).hexdigest()
        if not path.exists():
            with replacing(path, many_writers=True) as draft, draft.open("wb") as file:
                file.writelines(chunks)
        return path

    def _download(self, url: str, limit: int) -> Iterator[bytes]:
        deadline, size = time.monotonic() + self.timeout, 0
        try:
            with urlopen(escape(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=self.timeout) as response:
                while chunk := response.read1(2**20):
                    size += len(chunk)
                    if size + (response.length or 0) > limit:
                        raise OSError(f"it is larger than {limit // 2**20} MiB")
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it takes over {self.timeout:g} s (SWIFT_TIMEOUT)")
                    yield chunk
        except (OSError, HTTPException, ValueError) as error:
            shown = re.sub(r"//[^/]*@", "//", url.partition("?")[0])[:300]  # Either part may hold a secret.
            raise BadRowError(f"cannot fetch {shown!r}: {error}. Fix the URL, or download the file.") from None


def _decode(text: str, kind: MediaKind) -> list[bytes]:
    try:
        return [base64.urlsafe_b64decode("".join(text.split()) + "==")]
    except ValueError:
        raise BadRowError(f"the {kind} {quote(text)} is neither a file nor valid base64.") from None
