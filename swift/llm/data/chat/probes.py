"""Small probe chats show how a chat template behaves when they are rendered."""

from collections.abc import Sequence
from dataclasses import replace

from swift.llm.data.chat.conversation import Message

SYSTEM = Message("system", "ProbeSystem")
QUESTION = Message("user", "ProbeQuestion")
ANSWER = Message("assistant", "ProbeAnswer")
REASONING = "ProbeReasoning"
_FUNCTION = {"name": "probe_tool", "description": "Probes.", "parameters": {"type": "object", "properties": {}}}
TOOLS = ({"type": "function", "function": _FUNCTION},)
CALL = {"type": "function", "id": "probe1234", "function": {"name": "probe_call", "arguments": {}}}
CALLING = replace(ANSWER, content="", tool_calls=(CALL,))
RESULT = Message("tool", "ProbeResult", extras={"name": "probe_call", "tool_call_id": CALL["id"]})


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Returns the length of the common prefix, in characters or in tokens."""
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
