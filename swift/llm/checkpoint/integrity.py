"""Checks that the files on disk are what was written."""

import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

_SAMPLE_BYTES, _SAMPLES = 2**16, 256


@dataclass(frozen=True)
class FileFacts:
    size: int
    sample: int | None = None  # Only tensor files have this checksum, since people edit the small files.

    @classmethod
    def of(cls, path: Path) -> "FileFacts":
        return cls(path.stat().st_size, sampled_checksum(path) if path.suffix == ".safetensors" else None)

    def fault_of(self, path: Path) -> str | None:
        if not path.is_file():
            return "is missing"
        if (size := path.stat().st_size) != self.size:
            return f"has {size} bytes in place of {self.size}"
        return "has other bytes than were written" if self.sample not in (None, sampled_checksum(path)) else None


def is_cut_short(path: Path) -> bool:
    """Checks a file of another program's checkpoint, which has no manifest. Both formats record their own length."""
    if path.suffix != ".safetensors":
        return not zipfile.is_zipfile(path)
    try:
        with safe_open(path, "numpy"):
            return False
    except SafetensorError:
        return True


def sampled_checksum(path: Path) -> int:
    """Returns a CRC-32 of the whole of a small file, or of evenly spaced blocks of a large one, which is fast."""
    checksum = 0
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        starts = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))
        for start in (*starts, max(0, size - _SAMPLE_BYTES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum
