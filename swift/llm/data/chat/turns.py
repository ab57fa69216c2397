"""Renders one turn: the prompt that inference will see, and the answer to be generated after it."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.data.chat.conversation import Conversation, Json, Message, Weight
from swift.llm.data.chat.probes import shared_length
from swift.llm.data.chat.template import THINK_CLOSE, THINK_OPEN, ChatTemplate


class Span(NamedTuple):
    """A range of characters that is trained, unless its weight is 0."""

    start: int
    stop: int
    weight: Weight = None
    query: str | None = None  # For an answer, this is the text of the message before it.

    def moved(self, by: int) -> "Span":
        return self._replace(start=self.start + by, stop=self.stop + by)


@dataclass(frozen=True)
class Turn:
    prompt: str
    answer: str  # It ends with its stop token.
    variables: Json  # The prompt was rendered with these template variables.

    @property
    def text(self) -> str:
        return self.prompt + self.answer


def render_turn(conversation: Conversation, index: int, template: ChatTemplate) -> Turn:
    """Renders message `index` as an answer, which is whatever the template adds to its generation prompt."""
    message, given = conversation.messages[index], conversation.template_options
    thinks = bool(_split_reasoning(message)[0])
    choices = [given, {"enable_thinking": thinks or THINK_CLOSE in message.content, **given}]
    if not thinks and template.thinks_by_default:
        choices.insert(0, {"enable_thinking": False, **given})
    for variables in choices:
        prompt, full = _render_both(conversation, index, message, variables, template)
        if full.startswith(prompt):
            answer = template.left_out_reasoning(message) + full[len(prompt) :]
            return Turn(prompt, template.stops.through(answer, bool(message.tool_calls)), variables)
    if turn := _after_prefill(conversation, index, template) or _apart_from_history(conversation, index, template):
        return turn
    if index == 0:
        raise BadRowError(
            "the row opens with an assistant message, which the model's chat template cannot prompt for. "
            'Put a user or system message before it, or give it "loss": false.'
        )
    shared = shared_length(prompt, full)
    raise BadRowError(
        f"the model's chat template prompts for the answer {quote(message.content)} with "
        f"{prompt[shared : shared + 40]!r}, but writes the finished turn with {full[shared : shared + 40]!r}, so "
        "training would not match inference. Begin the answer as the prompt does, or change the model's template."
    )


def trained_parts(conversation: Conversation, index: int, answer: str, template: ChatTemplate) -> list[Span]:
    """A tool call begins where the answer without it would end. The stop token goes with the last one."""
    message, query = conversation.messages[index], conversation.messages[index - 1].content if index else None
    if len(weights := {*message.part_weights} or {None}) == 1:
        return [Span(0, len(answer), weights.pop(), query)] if message.trained else []
    edges = [0]
    for shorter in message.first_parts():
        turn = render_turn(replace(conversation, messages=(*conversation.messages[:index], shorter)), index, template)
        edges.append(shared_length(template.stops.without(turn.answer), answer))
    parts = zip(pairwise([*edges, len(answer)]), message.part_weights, strict=True)
    return [Span(start, stop, weight, query) for (start, stop), weight in parts if weight != 0]


def check_prompt(history: Conversation, prompt: str, template: ChatTemplate, start: int) -> None:
    """Refuses a row if the template ignores its tools, or one of its messages from `start` on."""
    if history.tools and not start and template.render(replace(history, tools=()), prompt=True) == prompt:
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


def check_answer(message: Message, answer: str, template: ChatTemplate) -> None:
    """Refuses a row whose answer the template prints only in part. It may move white space and <think> tags."""
    parts = [("reasoning", message.reasoning)]
    parts += [("text", text) for text in re.split("</?think>", message.content)]
    parts += [("tool call", call["function"]["name"]) for call in message.tool_calls]
    inexact = [(kind, text) for kind, text in parts if text.strip() not in answer]
    missing = [(kind, text) for kind, text in inexact if "".join(text.split()) not in "".join(answer.split())]
    # A part that is left out may also occur in another part, as the name of a tool that is called twice does.
    if not missing and message.tool_calls and (kind := template.leaves_out(message)):
        missing = [[part for part in parts if part[0] == kind and part[1].strip()][-1]]
    for kind, text in missing:
        raise BadRowError(
            f"the model's chat template leaves the {kind} {quote(text)} out of the answer, so it would not be "
            "learned. Remove it, or use a model whose template prints it."
        )


def _render_both(
    conversation: Conversation, index: int, answer: Message, variables: Json, template: ChatTemplate
) -> tuple[str, str]:
    """Renders the history twice: with the generation prompt, and with the answer."""
    history = Conversation(conversation.messages[:index], conversation.tools, variables)
    finished = replace(history, messages=(*history.messages, answer))
    return template.render(history, prompt=True), template.render(finished, prompt=False)


def _after_prefill(conversation: Conversation, index: int, template: ChatTemplate) -> Turn | None:
    """Handles a generation prompt whose end a finished turn lacks, such as DeepSeek-R1's <think>."""
    message, variables = conversation.messages[index], conversation.template_options
    prefill, (reasoning, text) = template.prefill(variables), _split_reasoning(message)
    opens_reasoning = prefill.rstrip().endswith(THINK_OPEN)
    if not prefill or (reasoning and not opens_reasoning):
        return None
    bare = replace(message, reasoning="", content=text)
    prompt, full = _render_both(conversation, index, bare, variables, template)
    if not prompt.endswith(prefill) or not full.startswith(header := prompt.removesuffix(prefill)):
        return None
    answer = full[len(header) :]
    if opens_reasoning:
        answer = reasoning + (answer if answer.startswith(THINK_CLOSE) else f"\n{THINK_CLOSE}\n\n{answer}")
    return Turn(prompt, template.stops.through(answer, bool(message.tool_calls)), variables)


def _apart_from_history(conversation: Conversation, index: int, template: ChatTemplate) -> Turn | None:
    """Handles a template that rewrites the history once the answer is there, as gpt-oss's does."""
    messages = conversation.messages
    question = next((message for message in reversed(messages[:index]) if message.role == "user"), None)
    if question is None or sum(message.role != "system" for message in messages[:index]) < 2:
        return None
    turn = render_turn(replace(conversation, messages=(question, messages[index])), 1, template)
    prompt, full = _render_both(conversation, index, messages[index], turn.variables, template)
    asked = template.render(Conversation((question,), conversation.tools, turn.variables), prompt=False)
    header = turn.prompt[len(asked) :]
    is_same_turn = header and prompt.endswith(header) and header + template.stops.without(turn.answer) in full
    return replace(turn, prompt=prompt) if is_same_turn else None


def _split_reasoning(message: Message) -> tuple[str, str]:
    """Returns the reasoning and the text, even if the content holds both."""
    before, closed, after = message.content.partition(THINK_CLOSE)
    is_in_a_call = bool(message.part_ends) and len(before) >= message.part_ends[0]
    if message.reasoning or not closed or is_in_a_call:
        return message.reasoning.strip(), message.content
    return before.strip().removeprefix(THINK_OPEN).strip(), after.lstrip("\n")
