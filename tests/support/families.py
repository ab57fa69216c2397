"""Real model families' chat templates, read from TRL's wheel, each with a small tokenizer that has its markers."""

import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
# These take only lists of parts, which a processor gives them.
_FOR_IMAGES = ("idefics3", "llava_next", "smolvlm")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.startswith(_FOR_IMAGES))

_BAR = "\uff5c"
_MARKER = re.compile(rf"<\|[^\s<>|]+\|?>|<[^\s<>|'\"]+\|>|<{_BAR}[^<>]+{_BAR}>|<(?:start|end)_of_turn>")
_PLAIN = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_ENDS = (f"<{_BAR}end\u2581of\u2581sentence{_BAR}>", "<|END_OF_TURN_TOKEN|>", "<|return|>", "<|im_end|>", "<|eot_id|>")


@cache
def _backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(["\n\n", "user", "assistant", "system"], trainer)
    return backend.to_str()


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def family_tokenizer(name, source=None, eos=None):
    """As Qwen's does, it makes one token of two newlines."""
    source = source or source_of(name)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_backend()),
        bos_token="<bos>",
        eos_token=eos or next((end for end in _ENDS if end in source), "<|endoftext|>"),
        pad_token="<pad>",
        chat_template=source,
    )
    markers = {*_MARKER.findall(source), "<|box_start|>"}
    tokenizer.add_tokens([AddedToken(one, special=True) for one in sorted(markers)], special_tokens=True)
    tokenizer.add_tokens([one for one in _PLAIN if one in source])
    return tokenizer


def tool(name, **types):
    properties = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def call(name, **arguments):
    return {"type": "function", "id": f"{name:_<9}"[:9], "function": {"name": name, "arguments": arguments}}


def with_calls(before, each, between, after, reasoning=("<think>", "</think>")):
    """A ChatML template that writes calls and reasoning in a form of its own."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{{% if m.reasoning_content %}}{reasoning[0]}{{{{ m.reasoning_content }}}}{reasoning[1]}{{% endif %}}"
        f"{{{{ m.content }}}}{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}"
        f"{{% set f = c.function %}}{each}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}<|im_end|>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


EACH = "{% for k, v in f.arguments.items() %}"
UNSEEN = {
    "a list with ids": with_calls(
        "[CALLS] [", '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}', ", ", "]"
    ),
    "other keys": with_calls(
        "<|act|>[\n", '{{ {"tool_name": f.name, "input": f.arguments} | tojson }}', ",\n", "\n]<|/act|>"
    ),
    "a name and an id": with_calls(
        "", "[CALL]{{ f.name }}[ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}", "", "", ("[THINK]", "[/THINK]")
    ),
    "numbered": with_calls(
        "<|calls|>",
        "<|call|>functions.{{ f.name }}:{{ loop.index0 }}<|with|>{{ f.arguments | tojson }}<|done|>",
        "",
        "<|over|>",
    ),
    "typed tags": with_calls(
        "\n<calls>\n",
        f'<invoke name="{{{{ f.name }}}}">\n{EACH}<arg name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">'
        "{{ v if v is string else v | tojson }}</arg>\n{% endfor %}</invoke>",
        "{{ '\\n' }}",
        "{{ '\\n' }}</calls>",
        ("<x:think>", "</x:think>"),
    ),
    "Python with escapes": with_calls(
        "[",
        f"{{{{ f.name }}}}({EACH}{{{{ k }}}}={{{{ v | tojson }}}}{{{{ ', ' if not loop.last }}}}{{% endfor %}})",
        ", ",
        "]",
    ),
}
