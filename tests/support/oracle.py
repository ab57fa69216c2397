"""The same training done by transformers' own Trainer on padded batches, with none of our code."""

import json
import re

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments


def labelled_rows(tokenizer, path):
    """Trains each ChatML answer through its end marker."""
    rows = []
    for line in path.read_text().splitlines():
        text = tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False)
        answers = [match.span(1) for match in re.finditer(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", text, re.S)]
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        labels = [
            token if any(first < stop and start < last for first, last in answers) else -100
            for token, (start, stop) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
        ]
        rows.append({"input_ids": encoded.input_ids, "labels": labels})
    return rows


def with_lora(model, **options):
    torch.manual_seed(42)
    settings = {"r": 8, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"} | options
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))


def train_with_trainer(model, rows, collate, scratch, *, rows_per_step, steps, learning_rate):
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
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model=model, args=args, train_dataset=rows, data_collator=collate)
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
