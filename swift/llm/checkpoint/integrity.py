"""Whether files on disk are what was written."""

import json
import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

_SAMPLE_BYTES, _SAMPLES = 2**16, 256


@dataclass(frozen=True)
class FileFacts:
    size: int
    sample: int | None = None
    """Only for tensors: people edit the small files."""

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
    """For other programs' checkpoints, which have no manifest. Both formats record their own length."""
    if path.suffix != ".safetensors":
        return not zipfile.is_zipfile(path)
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, 10**8)))
        ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        return bool(path.stat().st_size < 8 + length + max(ends, default=0))
    except (ValueError, LookupError, TypeError, AttributeError):
        return True


def sampled_checksum(path: Path) -> int:
    """A CRC-32 of the whole of a small file, and of evenly spaced blocks of a large one, which takes no time."""
    checksum = 0
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        starts = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))
        for start in (*starts, max(0, size - _SAMPLE_BYTES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum
