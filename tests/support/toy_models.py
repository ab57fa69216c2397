"""Small tokenizers, and chat templates that each show the habits of one family of models."""

import copy
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = {
    # Adds a system prompt of its own.
    "chatml": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # Only the last answer keeps its reasoning, and gets an empty block if it has none.
    "qwen3": (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        "{{ m.content }}{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # Closes the reasoning block in the prompt unless told to think.
    "switch": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>"
        "{% if not enable_thinking %}</think>{% endif %}{% endif %}"
    ),
    # Writes BOS, prints the date and trims.
    "llama3": (
        "{{ bos_token }}{{ strftime_now('%Y') }}"
        "{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
    ),
    # Refuses a system role and turns out of order; never prints the end-of-text token.
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}"
        "<|head|>{{ m.role }}\n{{ m.content | trim }}<|eot|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant\n{% endif %}"
    ),
    # No generation prompt, and the system prompt shows only in a final user message.
    "mistral": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}{% endif %}"
        "{% endfor %}"
    ),
    # Markers swallow the white space after them, and the end-of-text token follows the whole chat.
    "phi": (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% else %}{{ eos_token }}{% endif %}"
    ),
    # No stop token at all.
    "plain": (
        "{% for m in messages %}{{ '\\n' + m.role }}: {{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '\\nassistant:' }}{% endif %}"
    ),
}
STOPS = {
    "chatml": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "switch": "<|im_end|>",
    "llama3": "<|eot|>",
    "gemma": "<|eot|>",
    "mistral": "</s>",
    "phi": "<|end|>",
    "plain": "</s>",
}


@cache
def _vocabulary():
    """Byte-level, so it can spell anything; it adds BOS, and merges newlines as real ones do."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    markers = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|body|>", "<|eot|>", "[INST]", "[/INST]"]
    trainer = trainers.BpeTrainer(
        special_tokens=markers, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(["\n\n", "user", "assistant", "system", "Hello", " there"], trainer)
    backend.add_special_tokens([AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return backend


def toy_tokenizer(family):
    """Its pad token is its end-of-text token."""
    return PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(_vocabulary()),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=TEMPLATES.get(family),
    )


def chat(*texts, system=None, **columns):
    """A row of alternating user and assistant messages. An object gives a message more keys."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    for index, text in enumerate(texts):
        fields = text if isinstance(text, dict) else {"content": text}
        messages.append({"role": ("user", "assistant")[index % 2], **fields})
    return {"messages": messages, **columns}
