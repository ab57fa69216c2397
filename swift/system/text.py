"""Makes untrusted text safe to print or to record."""

import json
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_JSON = re.compile(f"{_CONTROLS.pattern}|[\u2028\u2029]")
# A generative reranker's positive and negative tokens are words of its vocabulary.
_SECRET_NAME = re.compile(r"(?<!positive)(?<!negative)(^|_)(token|key|secret|password)$", re.IGNORECASE)
_URL = re.compile(r"(?P<scheme>\b\w+://)(?P<login>[^/\s]*@)?(?P<place>[^?\s]*)(?P<query>\?\S+)?")


def printable(text: str) -> str:
    """Escapes the characters that a terminal would act on, except line ends and tabs."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def json_line(value: Any, indent: int | None = None) -> str:
    """Keeps non-ASCII text legible, but escapes whatever would end a line or act on a terminal."""
    text = json.dumps(value, ensure_ascii=False, default=str, indent=indent)
    return _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def without_secrets(value: Any, name: str = "") -> Any:
    """Hides the values of keys that are named like secrets, and removes the login and the query of URLs."""
    if isinstance(value, Mapping) and name != "columns":  # A column may well be called answer_key.
        return {key: without_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, name) for item in value]
    if not isinstance(value, str) or name == "system":  # A prompt is read back, and must stay as it was.
        return value
    return HIDDEN if _SECRET_NAME.search(name) else _URL.sub(r"\g<scheme>\g<place>", value)
