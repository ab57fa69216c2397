"""Writes the Modelfile: the chat template, the system prompt, the stop tokens and the sampling of `swift infer`."""

from dataclasses import dataclass, replace
from typing import Any, Self

from swift.config.errors import UsageError
from swift.llm.data.chat.probes import shared_length
from swift.llm.infer.parsing.markup import Markup
from swift.llm.infer.standalone import PromptDefaults
from swift.llm.model.loading.preprocessor import Preprocessor
from swift.pipelines.export.ollama.go_template import go_template
from swift.pipelines.export.ollama.joins import Joins
from swift.pipelines.export.trained_model import TrainedModel

_OLLAMA_CONTEXT = 4096  # Unless told otherwise, Ollama may drop what comes before a prompt's last 4,096 tokens.


@dataclass(frozen=True)
class Modelfile:
    commands: str  # All but FROM.
    adds_bos: bool  # The prompt begins with a BOS token that the runtime must add, as it does to raw text.
    notices: list[str]

    @classmethod
    def of(cls, model: TrainedModel) -> Self:
        preprocessor = model.preprocessor()
        defaults = model.prompt_defaults(preprocessor)
        joins = Joins.learn(defaults.renderer, defaults.variables)
        bos = defaults.renderer.template.text_start
        adds_bos = bool(bos) and joins.table["start>user"].startswith(bos)
        system = defaults.system or ""
        template = _template(defaults, joins, bos if adds_bos else "", "" if _can_quote(system) else system)
        lines = [f'TEMPLATE """{template}"""']
        if system and _can_quote(system):
            lines.append(f'SYSTEM """{system}"""')
        lines += [f"PARAMETER {name} {value}" for name, value in _parameters(model, preprocessor, defaults)]
        notices = [f"With {chat}, Ollama will not prompt exactly as training did." for chat in joins.inexact]
        if not joins.has_tools:
            notices.append("Ollama will refuse requests with tools: it cannot write them as the chat template does.")
        return cls("\n".join(lines) + "\n", adds_bos, notices)

    def text(self, weights: str) -> str:
        """`weights` is a relative path, so that the folder can be moved."""
        return f"FROM {weights}\n{self.commands}"


def _template(defaults: PromptDefaults, joins: Joins, bos: str, system: str) -> str:
    def without_bos(learned: Joins) -> Joins:
        starts = {key: text.removeprefix(bos) for key, text in learned.table.items() if key.startswith("start>")}
        return replace(learned, table=learned.table | starts)

    renderer, markup = defaults.renderer, Markup.learn(defaults.renderer.template)
    prompt, call = joins.table["user>end"], joins.table.get("user>name", "")
    call_marker = call[min(shared_length(prompt, call), len(prompt.rpartition(markup.reasoning_open)[0] or prompt)) :]
    is_closed = defaults.variables.get("enable_thinking") is False or markup.reasoning_close in prompt
    thinking = None
    if (renderer.template.reasoning_key or markup.reasoning_open in prompt) and not (is_closed or renderer.raw):
        without = Joins.learn(renderer, {**defaults.variables, "enable_thinking": False})
        thinking = without_bos(without), markup.reasoning_open, markup.reasoning_close
    return go_template(without_bos(joins), system, call_marker.rpartition(markup.reasoning_close)[2], thinking)


def _parameters(model: TrainedModel, preprocessor: Preprocessor, defaults: PromptDefaults) -> list[tuple[str, Any]]:
    """Each is stated, since Ollama's own defaults, such as a repeat penalty of 1.1, change even greedy answers."""
    args, tokenizer = model.args, preprocessor.tokenizer
    stops = () if defaults.renderer.raw else defaults.renderer.template.stops.tokens
    own, _ = preprocessor.generation_config(model.source(with_weights=False).folder, stops)
    ends = ends if isinstance(ends := own.get("eos_token_id", []), list) else [ends]
    words = [tokenizer.added_tokens_decoder[end].content for end in ends if end in tokenizer.added_tokens_decoder]
    for word in args.stop_words:
        if not _can_quote(word):
            raise UsageError(f"--stop_words {word!r} cannot be written in a Modelfile. Pass it with each request.")

    def setting(name: str, usual: float) -> Any:
        return next(value for value in (getattr(args, name), own.get(name), usual) if value is not None)

    parameters: list[tuple[str, Any]] = [
        ("stop", f'"""{word}"""' if '"' in word else f'"{word}"') for word in (*words, *args.stop_words) if word
    ]
    parameters += [
        ("temperature", setting("temperature", 1.0) if own.get("do_sample") else args.temperature or 0),
        ("top_k", max(0, setting("top_k", 0))),
        ("top_p", setting("top_p", 1.0)),
        ("repeat_penalty", setting("repetition_penalty", 1.0)),
    ]
    if args.max_new_tokens:
        parameters.append(("num_predict", args.max_new_tokens))
    trained_length = model.recorded.get("max_length") or 0
    if context := args.max_model_len or (trained_length > _OLLAMA_CONTEXT and trained_length):
        parameters.append(("num_ctx", context))
    return parameters


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and drops characters that are not printable."""
    return '""' not in text and text == text.strip('"') and text.replace("\n", "").replace("\t", "").isprintable()
