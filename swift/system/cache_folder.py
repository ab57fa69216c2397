"""Locates the folder in which files are cached between runs."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "swift-lockstep")
    return Path(os.environ.get("SWIFT_CACHE") or usual, name).expanduser().absolute()
