"""The values of the flags that lower layers tell apart."""

from typing import Literal

Dtype = Literal["bfloat16", "float16", "float32"]
Attention = Literal["sdpa", "eager", "flash_attention_2", "flash_attention_3", "flash_attention_4"]
Tuner = Literal["lora", "full", "lora_llm"]
ModelPart = Literal["llm", "vit", "aligner"]
