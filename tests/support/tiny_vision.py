"""Tiny random vision-language models with their real processors, and rows that mix text, images and video."""

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tiny import SIZES, write_rows
from toy_models import chat, toy_tokenizer

TOWER = {"hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.2}
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}


def template(image, video="", strings=True):
    """Without `strings` it takes only lists of parts, as LLaVA's does."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{{% if m.content is string %}}{'{{ m.content }}' * strings}{{% else %}}{{% for part in m.content %}}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tokenizer_with(**tokens):
    plain = toy_tokenizer("chatml")
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer, extra_special_tokens=tokens, **plain.special_tokens_map
    )


def text_config(tokenizer, **options):
    return SIZES | {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1} | options


def qwen(config_class, processor_class, video_class, tower, rope, **text):
    tokenizer = tokenizer_with(**QWEN_TOKENS)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
    sections = [share * SIZES["head_dim"] // 8 for share in (2, 1, 1)]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **rope}
    tower = TOWER | {"depth": 2, "num_heads": 2, "patch_size": 8, "out_hidden_size": SIZES["hidden_size"], **tower}
    config = config_class(text_config=text_config(tokenizer, rope_parameters=rope, **text), vision_config=tower, **ids)
    patches = {"patch_size": 8, "size": {"shortest_edge": 16**2, "longest_edge": 256**2}}
    shown = [f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")]
    images, videos = hf.Qwen2VLImageProcessor(**patches), video_class(**patches)
    return config, processor_class(images, tokenizer, videos, chat_template=template(*shown))


def qwen3_vl(config_class=hf.Qwen3VLConfig, **text):
    tower = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    return qwen(config_class, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, tower, {"mrope_interleaved": True}, **text)


def qwen3_vl_moe():
    """Its experts are stored transposed."""
    return qwen3_vl(hf.Qwen3VLMoeConfig, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)


def qwen2_5_vl():
    tower = {"window_size": 32, "fullatt_block_indexes": [1]}
    return qwen(hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, tower, {})


def llava():
    tokenizer = tokenizer_with(image_token="<image>")
    tower = hf.CLIPVisionConfig(**TOWER, num_hidden_layers=2, num_attention_heads=2, image_size=24, patch_size=8)
    text = hf.LlamaConfig(**text_config(tokenizer))
    images = hf.CLIPImageProcessor(size={"shortest_edge": 24}, crop_size=24)
    words = template("<image>\n", strings=False)
    processor = hf.LlavaProcessor(images, tokenizer, 8, "default", words, num_additional_image_tokens=1)
    return hf.LlavaConfig(vision_config=tower, text_config=text, image_token_id=tokenizer.image_token_id), processor


def internvl():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = tokenizer_with(**marks, video_token="<video>")
    tower = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": [32, 32], "patch_size": [8, 8]}
    text = text_config(tokenizer, model_type="qwen2")
    config = hf.InternVLConfig(vision_config=tower, text_config=text, image_token_id=tokenizer.context_image_token_id)
    size = {"height": 32, "width": 32}
    images, videos = hf.GotOcr2ImageProcessor(size=size, max_patches=4), hf.InternVLVideoProcessor(size=size)
    return config, hf.InternVLProcessor(images, tokenizer, videos, 4, template("<IMG_CONTEXT>\n", "<video>\n"))


def gemma3():
    tokenizer = tokenizer_with(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    tower = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    ids = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")}
    config = hf.Gemma3Config(text_config=text_config(tokenizer), vision_config=tower, mm_tokens_per_image=4, **ids)
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, hf.Gemma3Processor(images, tokenizer, template("<boi>"), image_seq_length=4)


FAMILIES = {build.__name__: build for build in (qwen3_vl, qwen3_vl_moe, qwen2_5_vl, llava, internvl, gemma3)}
WITH_VIDEO = ("qwen3_vl", "qwen2_5_vl", "internvl")


def save_tiny_vlm(folder, family):
    config, processor = FAMILIES[family]()
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.dim() > 1 and not weight.any():  # Gemma's projector, which would hide the image.
            weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def write_mixed_rows(folder, video):
    """Two steps of six rows. Each has an image, and so few that some micro-batches and ranks have none."""

    def picture(name, width, height):
        noise(width, height, seed=ord(name[-1])).save(path := folder / f"{name}.png")
        return str(path)

    frames = [picture(f"frame{n}", 32, 48) for n in range(4)]
    rows = [chat("abc " * (3 * n + 1), "fed " * (12 - n)) for n in range(12)]
    rows[1] = chat("<image>What?", "a cat", images=[picture("a", 64, 48)])
    pictures = [picture("b", 32, 96), picture("c", 40, 40), picture("d", 100, 30)]
    rows[8] = chat("Is <image> like <image>?", "no", "And<image>", "yes", system="Look.", images=pictures)
    if video:
        rows[4] = chat("Watch <video>", "it moves", videos=[frames])
        rows[9] = chat("<video> or <image>", "both", videos=[frames], images=pictures[:1])
    return write_rows(folder / "mixed.jsonl", rows)
