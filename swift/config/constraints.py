"""The flags that constrain the answers of `swift infer`."""

import json
from dataclasses import dataclass
from pathlib import Path

from swift.config.errors import UsageError
from swift.config.flags import Flags, answers_flag

_WORDS = {"response_format": ("text", "json_object"), "logit_bias": ()}


@dataclass(frozen=True, kw_only=True)
class ConstraintFlags(Flags):
    """Structured output"""

    response_format: str | None = answers_flag(
        None, "json_object, or a JSON schema or OpenAI's response_format, as JSON or a file."
    )
    tool_choice: str | None = answers_flag(None, "auto, none, required, or the name of the tool that must be called.")
    parallel_tool_calls: bool = answers_flag(True, "False keeps an answer to one tool call.")
    logit_bias: str | None = answers_flag(None, 'Biases by token id, as in {"42": -100}: JSON or a file.')

    def __post_init__(self) -> None:
        super().__post_init__()
        # A job is known by a file's content, and not by its path or its layout.
        for name, words in _WORDS.items():
            if (value := getattr(self, name)) is not None and value not in words:
                object.__setattr__(self, name, _as_json(name, value))


def _as_json(name: str, given: str) -> str:
    try:
        is_inline = given.lstrip().startswith("{")
        value = json.loads(given if is_inline else Path(given).expanduser().read_bytes())
    except OSError as error:
        forms = ", ".join([*_WORDS[name], "a JSON object or a file with one"])
        raise UsageError(f"--{name} takes {forms}. Cannot read {given[:200]}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--{name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UsageError(f"--{name}: {given} does not hold a JSON object.")
    return json.dumps(value)
