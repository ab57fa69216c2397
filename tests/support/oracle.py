"""The same training done by transformers' own Trainer on padded batches, with none of our code."""

import json
import re

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)


def labelled_rows(tokenizer, path):
    """Trains each ChatML answer through its end marker."""
    rows = []
    for line in path.read_text().splitlines():
        text = tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False).removesuffix("\n")
        answers = [match.span(1) for match in re.finditer(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", text, re.S)]
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        labels = [
            token if any(first < stop and start < last for first, last in answers) else -100
            for token, (start, stop) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
        ]
        rows.append({"input_ids": encoded.input_ids, "labels": labels})
    return rows


def vision_collator(processor):
    """Rows through the processor as one padded batch, with each answer's tokens found in the result."""
    opening = processor.tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False)
    end = processor.tokenizer.convert_tokens_to_ids("<|im_end|>")

    def with_parts(message):
        pieces = filter(None, re.split("(<image>|<video>)", message["content"]))
        parts = [{"type": p[1:-1]} if p in ("<image>", "<video>") else {"type": "text", "text": p} for p in pieces]
        return {"role": message["role"], "content": parts}

    def collate(rows):
        texts = [processor.apply_chat_template(list(map(with_parts, row["messages"]))) for row in rows]
        media = {}
        if any(images := [list(map(Image.open, row.get("images", []))) for row in rows]):
            media["images"] = images
        if videos := [[Image.open(path) for path in frames] for row in rows for frames in row.get("videos", [])]:
            about = [{"total_num_frames": len(v), "fps": 2, "frames_indices": list(range(len(v)))} for v in videos]
            media |= {"videos": videos, "video_metadata": about, "do_sample_frames": False}
        batch = processor(text=texts, padding=True, padding_side="right", return_tensors="pt", **media)
        labels = torch.full_like(batch["input_ids"], -100)
        for line, ids in enumerate(batch["input_ids"].tolist()):
            for start in (n + len(opening) for n in range(len(ids)) if ids[n : n + len(opening)] == opening):
                stop = ids.index(end, start) + 1
                labels[line, start:stop] = batch["input_ids"][line, start:stop]
        return {name: value for name, value in batch.items() if torch.is_tensor(value)} | {"labels": labels}

    return collate


def train_vision_model(folder, data, scratch, *, prepare, **options):
    """`prepare` freezes or adapts the model."""
    model = prepare(AutoModelForImageTextToText.from_pretrained(folder))
    rows = list(map(json.loads, data.read_text().splitlines()))
    collate = vision_collator(AutoProcessor.from_pretrained(folder))
    return model, train_with_trainer(model, rows, collate, scratch, **options)


def with_lora(model, **options):
    torch.manual_seed(42)
    settings = {
        "task_type": "CAUSAL_LM",
        "r": 8,
        "lora_alpha": 32,
        "lora_dropout": 0.0,
        "target_modules": "all-linear",
    } | options
    return get_peft_model(model, LoraConfig(**settings))


def train_with_trainer(
    model, rows, collate, scratch, *, rows_per_step, steps, learning_rate, save_steps=0, optimizer=None
):
    """Returns the lines that Trainer logs. `model` is trained in place."""
    args = TrainingArguments(
        output_dir=scratch,
        use_cpu=True,
        per_device_train_batch_size=rows_per_step,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        max_steps=steps,
        learning_rate=learning_rate,
        lr_scheduler_type="cosine",
        weight_decay=0.1,
        adam_beta2=0.95,
        logging_steps=1,
        save_strategy="steps" if save_steps else "no",
        save_steps=save_steps,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model=model, args=args, train_dataset=rows, data_collator=collate, optimizers=(optimizer, None))
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


def train_text_model(folder, data, scratch, *, lora, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model = with_lora(model) if lora else model
    rows = labelled_rows(tokenizer, data)
    return model, train_with_trainer(model, rows, DataCollatorForSeq2Seq(tokenizer), scratch, **options)


def mean_loss(model, tokenizer, data):
    with torch.no_grad():
        return model.eval()(**DataCollatorForSeq2Seq(tokenizer)(labelled_rows(tokenizer, data))).loss.item()
