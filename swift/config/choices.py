"""The values of flags, and the key of `args.json`, that lower layers know too."""

from typing import Literal

Dtype = Literal["bfloat16", "float16", "float32"]
Attention = Literal["sdpa", "eager", "flash_attention_2", "flash_attention_3", "flash_attention_4"]
Tuner = Literal["lora", "full", "lora_llm"]
ModelPart = Literal["llm", "vit", "aligner"]

TEMPLATE_VARIABLES = "trained_template_variables"
"""The key under which `args.json` has the template variables of most answers. They follow from the data."""
