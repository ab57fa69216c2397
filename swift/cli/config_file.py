"""Reads flags from a YAML or JSON file."""

import json
import os
from collections import ChainMap
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.flags import Flags, by_field_name

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def read_config(cls: type[Flags], path: str) -> dict[str, Any]:
    """Returns the file's flags, and sets the variables of its ENV block that are not set already."""
    values = _load(path)
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold lines of `flag: value`.")
    environment = values.pop("ENV", None) or {}
    if not isinstance(environment, dict):
        raise UsageError(f"ENV in {path} must hold lines of `VARIABLE: value`.")
    for name, value in environment.items():
        os.environ.setdefault(str(name), str(value))
    return by_field_name(cls, {name: value for name, value in values.items() if value not in (None, "")}, f" in {path}")


def _load(path: str) -> Any:
    import yaml

    class TextLoader(yaml.BaseLoader):
        """Leaves scalars as text for each flag to convert: YAML 1.1 would read `no` as false and `007` as 7."""

        def construct_scalar(self, node: Any) -> Any:
            return None if node.style is None and node.value in ("null", "~") else node.value

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            own = super().construct_mapping(node, deep=True)
            merged = own.pop("<<", [])
            return dict(ChainMap(own, *merged if isinstance(merged, list) else [merged]))

    try:
        content = Path(path).expanduser().read_bytes()
        return json.loads(content) if path.lower().endswith(".json") else yaml.load(content, TextLoader)
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise UsageError(f"{path} cannot be parsed: {error}") from None
