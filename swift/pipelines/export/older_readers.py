"""Completes `config.json` for programs that read it as transformers 4 wrote it, such as Ollama."""

from pathlib import Path
from typing import Any

from swift.system.files import read_json, write_json

_REWRITTEN = ("quantization_config", "rope_scaling", "torch_dtype", "_name_or_path")


def spell_out_rope(folder: Path) -> None:
    """Such programs miss `rope_parameters` and silently take a base of 10,000. Most models then write nonsense."""
    config = read_json(folder / "config.json")
    for part in (config, config.get("text_config") or {}):
        if "rope_type" in (rope := part.get("rope_parameters") or {}):
            part |= _older_rope(rope)
    write_json(folder / "config.json", config)


def restore_published_keys(folder: Path, base: Path) -> None:
    """Puts back the keys that transformers 5 has renamed, or has moved into `text_config`."""
    saved, published = read_json(folder / "config.json"), read_json(base / "config.json")
    write_json(folder / "config.json", _restored(saved, published))


def _restored(saved: dict[str, Any], published: dict[str, Any]) -> dict[str, Any]:
    text = saved.get("text_config") or {}
    config = {name: text.get(name, value) for name, value in published.items() if name not in _REWRITTEN} | saved
    for name, part in saved.items():
        if name.endswith("_config") and isinstance(part, dict):
            config[name] = _restored(part, published.get(name) or {})
    rope = saved.get("rope_parameters") or ("text_config" not in published and text.get("rope_parameters")) or {}
    return config | _older_rope(rope.get("full_attention") or rope)


def _older_rope(parameters: dict[str, Any]) -> dict[str, Any]:
    rope = dict(parameters)
    older: dict[str, Any] = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        older["rope_scaling"] = {"type": rope["rope_type"]} | rope
    return older
