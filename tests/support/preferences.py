"""Preference rows, and the same training done with TRL's losses on whole padded steps, with none of our code."""

import copy
import json
import random
import re
import tempfile
from functools import cache
from types import SimpleNamespace

import torch
from jobs import LEARNING_RATE, ROWS_PER_STEP, STEPS
from oracle import with_lora
from tiny import write_rows
from torch.nn.utils.rnn import pad_sequence
from toy_models import chat
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, get_scheduler

ROWS = 2 * ROWS_PER_STEP


def write_preferences(path, rows=ROWS, seed=0):
    """Each row serves as a pair with a margin, and as a labelled answer."""
    rng = random.Random(seed)

    def text(*lengths):
        return "".join(rng.choices("abcdef", k=rng.choice(lengths)))

    def row(number):
        sides = chat(text(5, 40, 90), "y" + text(2, 9, 25)) | {"rejected_response": "n" + text(2, 9, 25)}
        return sides | {"label": number % 3 > 0, "margin": number % 4 / 4}

    return write_rows(path, list(map(row, range(rows))))


def _padded(sequences):
    """Each sequence is a prompt's tokens and an answer's."""
    ids = pad_sequence(
        [torch.tensor(prompt + answer) for prompt, answer in sequences], batch_first=True, padding_value=1
    )
    place = torch.arange(ids.shape[1])
    starts, stops = torch.tensor([[len(prompt), len(prompt + answer)] for prompt, answer in sequences]).T[:, :, None]
    return {
        "input_ids": ids,
        "attention_mask": (place < stops).long(),
        "completion_mask": ((place >= starts) & (place < stops)).long(),
    }


def _sides(tokenizer, row, whole=False):
    for answer in row["messages"][-1]["content"], row["rejected_response"]:
        text = tokenizer.apply_chat_template(
            [*row["messages"][:-1], {"role": "assistant", "content": answer}], tokenize=False
        )
        parts = re.fullmatch(r"(.*assistant\n)(.*)", text if whole else text.removesuffix("\n"), re.S).groups()
        yield tuple(tokenizer.encode(part, add_special_tokens=False) for part in parts)


def _pairs(tokenizer, rows, whole=False):
    chosen, rejected = zip(*(_sides(tokenizer, row, whole) for row in rows), strict=True)
    return _padded(chosen + rejected)


def _log_probabilities(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
    mask = batch["completion_mask"][:, 1:]
    return logits.log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0] * mask, mask


def _trainer(kind, model, tokenizer, options, **more):
    import trl
    from datasets import Dataset

    config = getattr(trl, f"{kind}Config")(
        tempfile.gettempdir(), use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False, **options
    )
    row = (
        {"prompt": "a", "completion": "b", "label": True}
        if kind == "KTO"
        else {"prompt": "a", "chosen": "b", "rejected": "c"}
    )
    trainer = getattr(trl, f"{kind}Trainer")
    return trainer(model, args=config, train_dataset=Dataset.from_list([row] * 2), processing_class=tokenizer, **more)


def _dpo(model, reference, tokenizer, options):
    trainer = _trainer("DPO", model, tokenizer, options, ref_model=reference)
    return lambda rows: trainer.compute_loss(model, _pairs(tokenizer, rows)), trainer


def _kto(model, reference, tokenizer, options):
    trainer = _trainer("KTO", model, tokenizer, options, ref_model=reference)

    def loss(rows):
        own = [next(_sides(tokenizer, row)) for row in rows]
        mismatched = _padded([(prompt, own[number - 1][1]) for number, (prompt, _) in enumerate(own)])
        batch = _padded(own) | {f"KL_{name}": value for name, value in mismatched.items()}
        return trainer.compute_loss(model, batch | {"label": torch.tensor([row["label"] for row in rows])})

    return loss, trainer


def _rm(model, _, tokenizer, options):
    trainer = _trainer("Reward", model, tokenizer, options)

    def loss(rows):
        batch = {
            name: value for name, value in _pairs(tokenizer, rows, whole=True).items() if name != "completion_mask"
        }
        batch["input_ids"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, model.config.pad_token_id)
        return trainer.compute_loss(model, batch | {"margin": torch.tensor([row["margin"] for row in rows])})

    return loss, trainer


def _without_reference(model, _, tokenizer, options):
    """TRL's ORPO adds the prompt to the cross-entropy, unlike ms-swift's, so only its pairwise terms are taken."""
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    own = SimpleNamespace(**{"alpha": 0.0, "label_smoothing": 0.0, "cpo_alpha": 1.0} | options)
    own.accelerator = SimpleNamespace(device="cpu")

    def loss(rows):
        per_token, mask = _log_probabilities(model, _pairs(tokenizer, rows))
        nll, sums = -per_token[: len(rows)].sum() / mask[: len(rows)].sum(), per_token.sum(1)
        if own.loss_type == "orpo":
            return nll - ORPOTrainer.odds_ratio_loss(own, *(sums / mask.sum(1)).chunk(2))[0].mean()
        logps = sums / mask.sum(1) if own.loss_type in ("ipo", "simpo") else sums
        return CPOTrainer.cpo_loss(own, *logps.chunk(2))[0].mean() + own.cpo_alpha * nll

    return loss, None


def _dpo_by_hand(model, reference, tokenizer, options):
    """For what TRL 1.16 does otherwise than ms-swift: smoothing of the sigmoid loss, and LD on the policy alone."""

    def loss(rows):
        (own, mask), (theirs, _) = (_log_probabilities(one, _pairs(tokenizer, rows)) for one in (model, reference))
        is_tail = mask.cumsum(1) > torch.minimum(*mask.sum(1).chunk(2)).repeat(2)[:, None]
        chosen, rejected = ((own * torch.where(is_tail, options["ld_alpha"], 1)).sum(1) - theirs.sum(1)).chunk(2)
        right = torch.full_like(chosen, 1 - options["label_smoothing"])
        return torch.nn.functional.binary_cross_entropy_with_logits(0.1 * (chosen - rejected), right)

    return loss, None


LOSSES = {"dpo": _dpo, "kto": _kto, "rm": _rm, "pairs": _without_reference, "by hand": _dpo_by_hand}


@cache
def _train(folder, data, tuner, kind, options, reference_folder):
    tokenizer, rows = AutoTokenizer.from_pretrained(folder), list(map(json.loads, data.read_text().splitlines()))
    model = (AutoModelForSequenceClassification if kind == "rm" else AutoModelForCausalLM).from_pretrained(folder)
    reference = AutoModelForCausalLM.from_pretrained(reference_folder) if reference_folder else copy.deepcopy(model)
    if tuner == "lora":
        model = with_lora(model, task_type="SEQ_CLS" if kind == "rm" else "CAUSAL_LM")
    loss_of, trainer = LOSSES[kind](model.train(), reference.requires_grad_(False), tokenizer, json.loads(options))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE / 10, betas=(0.9, 0.95), weight_decay=0)
    scheduler, lines = get_scheduler("cosine", optimizer, 0, STEPS), []
    for step in range(STEPS):
        (loss := loss_of((rows * STEPS)[step * ROWS_PER_STEP : (step + 1) * ROWS_PER_STEP])).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        logged = {name: values[-1] for name, values in trainer._metrics["train"].items()} if trainer else {}
        lines.append(logged | {"loss": loss.item(), "grad_norm": norm.item()})
    return lines


def trained_by_trl(folder, data, tuner, kind, options, reference=None):
    return _train(folder, data, tuner, kind, json.dumps(options), reference)


def run_ours(jobs, data, tuner, **flags):
    return jobs.run(dataset=data, tuner_type=tuner, weight_decay=0, learning_rate=LEARNING_RATE / 10, **flags)
