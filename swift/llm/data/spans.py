"""Conversations -> text, with the characters to train marked.

An answer is whatever the template adds to its own generation prompt. That holds for any template, and leaves each
answer in exactly the context that it will have at inference.
"""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from swift.llm.data.conversation import Conversation, Message
from swift.llm.data.faults import BadRowError, quote
from swift.llm.data.media import Media
from swift.llm.data.template import ChatTemplate, shared_length


@dataclass(frozen=True)
class Passage:
    """The text of one sequence, and its trained parts as ranges of characters."""

    text: str
    spans: tuple[tuple[int, int], ...]
    media: tuple[Media, ...] = ()


def find_passages(conversation: Conversation, template: ChatTemplate, with_prompts: bool = False) -> list[Passage]:
    """Answers share a passage until the template rewrites the history, as Qwen3's does to drop old reasoning."""
    passages: list[Passage] = []
    checked = 0
    for index, message in enumerate(conversation.messages):
        if not (message.trained or (with_prompts and message.role == "assistant")):
            continue
        history, prompt, answer = _render_turn(conversation, index, template)
        _check_prompt(history, prompt, template, start=checked)
        _check_answer(message, answer)
        spans = [
            (len(prompt) + start, len(prompt) + stop)
            for start, stop in _trained_parts(conversation, index, answer, template)
        ]
        if with_prompts:
            start = _new_from(prompt, passages[-1].text, conversation.messages[checked], template) if passages else 0
            spans.insert(0, (start, len(prompt)))
        checked = index
        earlier = passages.pop().spans if passages and prompt.startswith(passages[-1].text) else ()
        shown = tuple(item for before in history.messages for item in before.media)
        passages.append(Passage(prompt + answer, (*earlier, *spans), shown))
    return passages


def render_prompt(history: Conversation, template: ChatTemplate) -> str:
    _check_prompt(history, prompt := template.render(history, prompt=True), template, start=0)
    return prompt


def _trained_parts(
    conversation: Conversation, index: int, answer: str, template: ChatTemplate
) -> list[tuple[int, int]]:
    """A tool call begins where the answer without it would end. The stop token goes with the last one."""
    message = conversation.messages[index]
    if not message.spared:
        return [(0, len(answer))] * message.trained
    edges = [0]
    for shorter in message.first_parts():
        text = _render_turn(replace(conversation, messages=(*conversation.messages[:index], shorter)), index, template)[
            2
        ]
        edges.append(shared_length(template.without_stop(text), answer))
    return [span for part, span in enumerate(pairwise([*edges, len(answer)])) if part not in message.spared]


def _new_from(prompt: str, before: str, last_answer: Message, template: ChatTemplate) -> int:
    """Where a prompt goes beyond the text so far, even if that has been rewritten."""
    shared = shared_length(before, prompt)
    ending = last_answer.content.rpartition("</think>")[2].strip() + before[len(template.without_stop(before)) :]
    found = -1 if shared == len(before) else prompt.find(ending, max(0, shared - len(ending)))
    return shared if found < 0 else found + len(ending)


def _render_turn(conversation: Conversation, index: int, template: ChatTemplate) -> tuple[Conversation, str, str]:
    """The history before message `index`, its prompt, and the answer through its stop token."""
    messages = conversation.messages
    thinks = bool(messages[index].reasoning) or "</think>" in messages[index].content
    for options in conversation.template_options, {"enable_thinking": thinks, **conversation.template_options}:
        history = Conversation(messages[:index], conversation.tools, options)
        prompt = template.render(history, prompt=True)
        full = template.render(Conversation(messages[: index + 1], conversation.tools, options), prompt=False)
        if full.startswith(prompt):
            return history, prompt, template.through_stop(full[len(prompt) :])
    if index == 0:
        raise BadRowError(
            "the row opens with an assistant message, which the model's chat template cannot prompt for. "
            'Put a user or system message before it, or give it "loss": false.'
        )
    shared = shared_length(prompt, full)
    raise BadRowError(
        f"the model's chat template prompts for the answer {quote(messages[index].content)} with "
        f"{prompt[shared : shared + 40]!r}, but writes the finished turn with {full[shared : shared + 40]!r}, so "
        "training would not match inference. Begin the answer as the prompt does, or change the model's template."
    )


def _check_prompt(history: Conversation, prompt: str, template: ChatTemplate, start: int) -> None:
    """Refuses a row whose tools, or whose messages from `start` on, the template passes over."""
    if history.tools and template.render(replace(history, tools=()), prompt=True) == prompt:
        raise BadRowError('the model\'s chat template ignores "tools". Use a model made for tools, or remove them.')
    for index in range(start, len(history.messages)):
        message = history.messages[index]
        if message.role == "assistant" or message.media or message.content.strip() in prompt:
            continue
        # The text may only have been escaped or reflowed. It was ignored if other text gives the same prompt.
        other = (*history.messages[:index], replace(message, content="?"), *history.messages[index + 1 :])
        if template.render(replace(history, messages=other), prompt=True) == prompt:
            raise BadRowError(
                f"the model's chat template leaves out the {message.role} message {quote(message.content)}. "
                "Move its text into a user message, or remove it."
            )


def _check_answer(message: Message, answer: str) -> None:
    """Refuses a row whose answer the template prints only in part. It may move white space and <think> tags."""
    parts = [("reasoning", message.reasoning)]
    parts += [("text", text) for text in re.split("</?think>", message.content)]
    parts += [("tool call", call["function"]["name"]) for call in message.tool_calls]
    for kind, text in parts:
        if text.strip() not in answer and "".join(text.split()) not in "".join(answer.split()):
            raise BadRowError(
                f"the model's chat template leaves the {kind} {quote(text)} out of the answer, so it would not be "
                "learned. Remove it, or use a model whose template prints it."
            )
