"""The settings for images and videos that ms-swift takes from the environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from swift.config.errors import UsageError
from swift.config.values import convert

_VARIABLES = {
    "MAX_PIXELS": "max_pixels",
    "MIN_PIXELS": "min_pixels",
    "IMAGE_MAX_TOKEN_NUM": "image_tokens",
    "VIDEO_MAX_PIXELS": "frame_pixels",
    "VIDEO_MAX_TOKEN_NUM": "frame_tokens",
    "FPS": "fps",
    "FPS_MAX_FRAMES": "max_frames",
    "SWIFT_TIMEOUT": "url_timeout",
}


@dataclass(frozen=True)
class MediaLimits:
    max_pixels: int | None = None
    min_pixels: int | None = None
    image_tokens: int | None = None
    frame_pixels: int | None = None
    frame_tokens: int | None = None
    fps: float = 2.0
    max_frames: int = 768
    url_timeout: float = 20.0

    @classmethod
    def read(cls, variables: Mapping[str, str], max_pixels: int | None, given: Mapping[str, Any] | None = None) -> Self:
        """`given` is `--model_kwargs`. Where `--max_pixels` and MAX_PIXELS are both set, the smaller holds."""
        if unknown := [name for name in given or () if name.upper() not in _VARIABLES]:
            raise UsageError(f"--model_kwargs {unknown[0]} is not supported. Use {', '.join(_VARIABLES).lower()}.")
        variables = {**variables, **{name.upper(): str(value) for name, value in (given or {}).items()}}
        values: dict[str, Any] = {}
        for variable, name in _VARIABLES.items():
            if text := variables.get(variable, "").strip():
                try:
                    values[name] = convert(text, cls.__dataclass_fields__[name].type)
                    if not values[name] or values[name] < 0:
                        raise ValueError("a number above 0")
                except ValueError as expected:
                    raise UsageError(f"{variable} takes {expected}, not {text!r}.") from None
        values["max_pixels"] = min(filter(None, [max_pixels, values.get("max_pixels")]), default=None)
        return cls(**values)
