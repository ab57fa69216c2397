"""Applies the flags that change a model before it is used: its chat template, vocabulary and RoPE scaling."""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from swift.config.errors import UsageError
from swift.llm.model.settings import SourceSettings
from swift.system.plugins import run_plugins

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelOverrides:
    """Holds the contents of the files that flags name, so that other nodes need only the plug-ins."""

    chat_template: str | None = None
    new_tokens: tuple[str, ...] = ()
    rope: Mapping[str, Any] | None = None
    length: int | None = None
    plugins: tuple[Path, ...] = ()

    @classmethod
    def of(cls, settings: SourceSettings) -> Self:
        plugins = tuple(Path(name).expanduser().absolute() for name in settings.external_plugins)
        for path in plugins:
            _read("external_plugins", str(path))
        tokens = (
            token
            for given in settings.new_special_tokens
            for token in (_read("new_special_tokens", given).split() if given.lower().endswith(".txt") else [given])
        )
        template = _template_in(settings.chat_template) if settings.chat_template else None
        length = settings.max_model_len or settings.max_length
        return cls(template, tuple(dict.fromkeys(tokens)), _rope(settings.rope_scaling, length), length, plugins)

    def run_plugins(self) -> None:
        run_plugins(self.plugins)

    def change_tokenizer(self, tokenizer: Any) -> None:
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        if self.new_tokens:
            added = {"extra_special_tokens": list(self.new_tokens)}
            tokenizer.add_special_tokens(added, replace_extra_special_tokens=False)

    def change_config(self, config: Any) -> None:
        if self.rope is None:
            return
        text = config.get_text_config(decoder=True)
        own = getattr(text, "rope_parameters", None)
        if not own:
            raise UsageError("--rope_scaling needs a model with rotary positions, and this one has none.")
        own = own.get("full_attention", own)  # Sliding-window layers need no scaling.
        same_kind = own if own.get("rope_type") == self.rope["rope_type"] else {}
        built_for = {**same_kind, **self.rope}.get("original_max_position_embeddings") or text.max_position_embeddings
        factor = float(self.rope.get("factor") or math.ceil((self.length or 0) / built_for))
        if factor <= 1:
            logger.warning("--rope_scaling has no effect: the model takes %d tokens already.", built_for)
            return
        replaced = own.keys() & {"low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}
        if replaced and not same_kind:
            logger.warning("--rope_scaling replaces the model's own scaling, which it was trained with.")
            for name in replaced:
                del own[name]
        own.update(self.rope, factor=factor)
        if own["rope_type"] == "yarn":
            own["original_max_position_embeddings"] = built_for
        if own["rope_type"] != "dynamic":  # Dynamic scaling begins at this length, so it must stay.
            text.max_position_embeddings = int(built_for * factor)


def _rope(given: str | None, length: int | None) -> dict[str, Any] | None:
    if not given:
        return None
    try:
        rope = json.loads(given) if given.lstrip().startswith("{") else {"rope_type": given.lower()}
        kind = rope.pop("type", None)
        rope = {"rope_type": kind} | {name: _number(value) for name, value in rope.items()}
        if rope["rope_type"] not in ("linear", "dynamic", "yarn"):
            raise ValueError("its type must be linear, dynamic or yarn")
        if not isinstance(rope.get("factor", 1), int | float):
            raise ValueError("its factor must be a number")
    except ValueError as error:
        raise UsageError(f"--rope_scaling {given}: {error}.") from None
    if "factor" not in rope and not length:
        raise UsageError('--rope_scaling needs --max_model_len, or a factor, as in {"type": "yarn", "factor": 4}.')
    return rope


def _number(value: Any) -> Any:
    """YAML files give numbers as text."""
    return json.loads(value) if isinstance(value, str) and value.replace(".", "", 1).isdecimal() else value


def _template_in(name: str) -> str:
    text = _read("chat_template", name)
    try:
        text = json.loads(text)["chat_template"] if name.lower().endswith(".json") else text
    except (ValueError, KeyError, TypeError):
        raise UsageError(f'--chat_template {name}: a JSON file needs the key "chat_template".') from None
    if not isinstance(text, str) or "messages" not in text:
        raise UsageError(f"--chat_template {name} is no chat template: it never mentions `messages`.")
    return text


def _read(flag: str, name: str) -> str:
    try:
        return Path(name).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"--{flag} {name[:200]}: cannot read that file: {cause}.") from None
