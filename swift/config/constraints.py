"""The flags that constrain the answers of `swift infer`."""

from dataclasses import dataclass

from swift.config.flags import Flags


@dataclass(frozen=True, kw_only=True)
class ConstraintFlags(Flags):
    """Structured output"""
