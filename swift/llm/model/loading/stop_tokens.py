"""The tokens at which a model's answers end, and the `generation_config.json` that tells other programs of them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from swift.system.files import read_json

FILE = "generation_config.json"


def read_generation_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / FILE) if (folder / FILE).is_file() else {}


def own_stop_ids(folder: Path, config: Any, tokenizer: Any) -> list[int]:
    """Those that the model came with."""
    usual = getattr(config.get_text_config(decoder=True), "eos_token_id", None)
    ends = read_generation_config(folder).get("eos_token_id", usual)
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    return list(dict.fromkeys(end for end in ends if end is not None))


def generation_config(folder: Path, config: Any, tokenizer: Any, stop_tokens: Iterable[str]) -> dict[str, Any]:
    """The model's own, with the chat template's stop tokens added."""
    text = config.get_text_config(decoder=True)
    usual = {
        name: value for name in ("bos_token_id", "pad_token_id") if (value := getattr(text, name, None)) is not None
    }
    settings = read_generation_config(folder) or usual
    # With this mark transformers may build the settings anew from config.json.
    settings.pop("_from_model_config", None)
    ends = [*own_stop_ids(folder, config, tokenizer), *tokenizer.convert_tokens_to_ids(list(stop_tokens))]
    ends = list(dict.fromkeys(ends))
    return settings | ({"eos_token_id": ends if len(ends) > 1 else ends[0]} if ends else {})
