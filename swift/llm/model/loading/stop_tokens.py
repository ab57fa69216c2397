"""Reads a model's `generation_config.json`, and adds the chat template's stop tokens to it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from swift.system.files import read_json

FILE = "generation_config.json"


def generation_config(
    folder: Path, config: Any, tokenizer: Any, stop_tokens: Iterable[str]
) -> tuple[dict[str, Any], list[int]]:
    """Returns the settings with the stop tokens added, and the stop ids that the model came with."""
    text, saved = config.get_text_config(decoder=True), read_json(folder / FILE) if (folder / FILE).is_file() else {}
    given = saved.get("eos_token_id", getattr(text, "eos_token_id", None))
    own = [end for end in (*(given if isinstance(given, list) else [given]), tokenizer.eos_token_id) if end is not None]
    names = [name for name in ("bos_token_id", "pad_token_id") if getattr(text, name, None) is not None]
    settings = saved or {name: getattr(text, name) for name in names}
    # With this mark transformers may build the settings anew from config.json.
    settings.pop("_from_model_config", None)
    if ends := list(dict.fromkeys([*own, *tokenizer.convert_tokens_to_ids(list(stop_tokens))])):
        settings["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    return settings, own
