"""Bundles the parts of a model that turn rows into tokens: its config, tokenizer and processor."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from swift.config.media import MediaLimits
from swift.llm.data.chat.template import ensure_chat_template
from swift.llm.data.media.processor import MediaProcessor
from swift.llm.model.config import context_length, is_multimodal
from swift.llm.model.loading.source import ModelSource
from swift.system.files import read_json

logger = logging.getLogger(__name__)

NO_LENGTH_LIMIT = 2**31 - 1
GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Preprocessor:
    config: Any
    tokenizer: Any
    vision: MediaProcessor | None
    limits: MediaLimits

    @classmethod
    def of(cls, source: ModelSource, limits: MediaLimits, chats: bool = True) -> Self:
        config = source.config()
        processor = source.processor() if is_multimodal(config) else None
        tokenizer = processor.tokenizer if processor else source.tokenizer()
        if chats:
            ensure_chat_template(tokenizer)
        return cls(config, tokenizer, MediaProcessor(processor, limits) if processor else None, limits)

    @property
    def files(self) -> Any:
        """Returns the processor or tokenizer whose files are saved beside the weights."""
        return self.vision.processor if self.vision else self.tokenizer

    def generation_config(self, folder: Path, stop_tokens: Iterable[str]) -> tuple[dict[str, Any], list[int]]:
        """Returns the folder's generation settings with the stop tokens added, and the stop ids that it came with."""
        text, path = self.config.get_text_config(decoder=True), folder / GENERATION_CONFIG
        saved = read_json(path) if path.is_file() else {}
        given = saved.get("eos_token_id", getattr(text, "eos_token_id", None))
        given = given if isinstance(given, list) else [given]
        own = [end for end in (*given, self.tokenizer.eos_token_id) if end is not None]
        names = [name for name in ("bos_token_id", "pad_token_id") if getattr(text, name, None) is not None]
        settings = saved or {name: getattr(text, name) for name in names}
        # With this mark transformers may build the settings anew from config.json.
        settings.pop("_from_model_config", None)
        if ends := list(dict.fromkeys([*own, *self.tokenizer.convert_tokens_to_ids(list(stop_tokens))])):
            settings["eos_token_id"] = ends if len(ends) > 1 else ends[0]
        return settings, own

    def max_length(self, wanted: int | None) -> int:
        limit = context_length(self.config) or NO_LENGTH_LIMIT
        if not wanted or wanted <= limit:
            return wanted or limit
        if getattr(self.config.get_text_config(decoder=True), "rope_parameters", None):
            logger.warning("A length of %d is beyond the %d tokens that the model was built for.", wanted, limit)
            return wanted
        logger.warning("The model has only %d positions, which overrides --max_length %d.", limit, wanted)
        return limit
