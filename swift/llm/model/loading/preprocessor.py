"""Bundles the parts of a model that turn rows into tokens: its config, tokenizer and processor."""

import logging
from dataclasses import dataclass
from typing import Any, Self

from swift.config.media import MediaLimits
from swift.llm.data.chat.template import ensure_chat_template
from swift.llm.data.media.processor import MediaProcessor
from swift.llm.model.config import context_length, is_multimodal
from swift.llm.model.loading.source import ModelSource

logger = logging.getLogger(__name__)

NO_LENGTH_LIMIT = 2**31 - 1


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

    def max_length(self, wanted: int | None) -> int:
        limit = context_length(self.config) or NO_LENGTH_LIMIT
        if not wanted or wanted <= limit:
            return wanted or limit
        if getattr(self.config.get_text_config(decoder=True), "rope_parameters", None):
            logger.warning("A length of %d is beyond the %d tokens that the model was built for.", wanted, limit)
            return wanted
        logger.warning("The model has only %d positions, which overrides --max_length %d.", limit, wanted)
        return limit
