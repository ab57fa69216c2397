"""Fills in the {{NAME}} and {{AUTHOR}} placeholders of ms-swift's self-cognition data."""

import re
from dataclasses import dataclass, replace

from swift.llm.data.chat.conversation import Conversation

_PLACEHOLDERS = {"{{NAME}}": "model_name", "{{AUTHOR}}": "model_author"}
_CHINESE = re.compile("[\u4e00-\u9fff]")


@dataclass(frozen=True)
class SelfCognition:
    """Each field lists the Chinese form first and the English form last."""

    model_name: tuple[str, ...] = ()
    model_author: tuple[str, ...] = ()

    def fill(self, conversation: Conversation) -> tuple[Conversation, set[str]]:
        """Returns the filled conversation, and the flags that it has a placeholder for."""
        texts = "".join(message.content for message in conversation.messages)
        wanted = {mark: flag for mark, flag in _PLACEHOLDERS.items() if mark in texts}
        for mark, flag in wanted.items():
            if forms := getattr(self, flag):
                form = forms[0 if _CHINESE.search(texts) else -1]
                filled = (replace(one, content=one.content.replace(mark, form)) for one in conversation.messages)
                conversation = replace(conversation, messages=tuple(filled))
        return conversation, set(wanted.values())
