"""DPO's speed against ms-swift and TRL, and its peak memory against SFT on the same tokens.

    .venv/bin/python benchmarks/dpo.py cpu|1.7B|8B --peer OTHER_VENV/bin/swift [--short]

All are timed from outside, by when each step's line reaches logging.jsonl.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import workload
from speed import LEAN, OURS, step_times

from swift.llm.model.loading.source import find_model

TEMPLATE_TOKENS = 17
BOTH = (
    "--tuner_type lora --lora_rank 16 --lora_alpha 32 --lora_dropout 0 --max_length 4096 --logging_steps 1 "
    "--save_strategy no --dataset_shuffle false --train_dataloader_shuffle false --add_version false"
)
FAST = "--gradient_checkpointing false --use_logits_to_keep true"
# Each run has its pairs per micro-batch, and its flags.
PEER_RUNS = {
    "cpu": {"no flags": (1, ""), **{f"no gradient checkpointing, batch {n}": (n, FAST) for n in (1, 4)}},
    "gpu": {"padding-free": (32, LEAN), "padding-free, no gradient checkpointing": (8, f"{LEAN} {FAST}")},
}


def write_rows(folder: Path, count: int, scale: int) -> tuple[Path, Path]:
    """Prompts have about 130 tokens and answers about 30, times `scale`. The second file has each side as a chat."""
    rng, pairs, chats = np.random.default_rng(0), folder / "pairs.jsonl", folder / "chats.jsonl"

    def text(mean: int) -> str:
        return " ".join(rng.choice(workload.WORDS, int(rng.uniform(0.8, 1.2) * mean)))

    with pairs.open("w") as pair_file, chats.open("w") as chat_file:
        for _ in range(count):
            asked = {"system": "Answer.", "user": text(130 * scale - TEMPLATE_TOKENS)}
            prompt = [{"role": role, "content": content} for role, content in asked.items()]
            sides = [[*prompt, {"role": "assistant", "content": text(30 * scale)}] for _ in range(2)]
            print(json.dumps({"messages": sides[0], "rejected_response": sides[1][-1]["content"]}), file=pair_file)
            chat_file.writelines(json.dumps({"messages": side}) + "\n" for side in sides)
    return pairs, chats


def train_with_trl(model: str, data: str, dtype: str, batch: str, per_step: str, steps: str, _: str, out: str) -> None:
    import peft
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    class Log(TrainerCallback):
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            with Path(out, "logging.jsonl").open("a") as file:
                print(json.dumps(logs), file=file)

    rows = [
        {"prompt": row["messages"][:-1], "chosen": row["messages"][-1:]}
        | {"rejected": [{"role": "assistant", "content": row["rejected_response"]}]}
        for row in map(json.loads, Path(data).read_text().splitlines())
    ]
    config = trl.DPOConfig(
        out,
        model_init_kwargs={"dtype": dtype},
        use_cpu=dtype == "float32",
        bf16=dtype == "bfloat16",
        gradient_checkpointing=False,
        per_device_train_batch_size=int(batch),
        gradient_accumulation_steps=int(per_step) // int(batch),
        max_steps=int(steps),
        max_length=4096,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trl.DPOTrainer(
        model, args=config, train_dataset=Dataset.from_list(rows), peft_config=lora, callbacks=[Log()]
    ).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["cpu", *workload.QWEN3])
    parser.add_argument("--peer", type=Path, help="ms-swift's command. Without it, ms-swift does not run.")
    parser.add_argument("--short", action="store_true", help="Only our DPO run, and fewer steps on a GPU.")
    options = parser.parse_args()
    if options.short and options.peer:
        parser.error("--short leaves out the peer, so it cannot be given with --peer")
    on_cpu = options.size == "cpu"
    per_step, warm_up, steps = (8, 1, 4) if on_cpu else (32, 2, 6) if options.short else (32, 6, 26)
    dtype = "float32" if on_cpu else "bfloat16"
    theirs = f"--model_type {'llama' if on_cpu else 'qwen3'} --template chatml --check_model false"
    theirs += " --fp16 false --bf16 false" if on_cpu else ""

    with tempfile.TemporaryDirectory() as scratch:
        folder, model = Path(scratch), find_model(workload.SMOL_LM).folder
        model = model if on_cpu else workload.save_qwen3(options.size, folder / "model", model)
        pairs, chats = write_rows(folder, steps * per_step, 1 if on_cpu else 4)

        def command(program: Path, task: str, data: Path, batch: int, rows: int, flags: str = "") -> list[object]:
            sizes = f"--per_device_train_batch_size {batch} --gradient_accumulation_steps {rows // batch}"
            words = f"{BOTH} {sizes} --max_steps {steps} --torch_dtype {dtype} --use_cpu {on_cpu} {flags}".split()
            return [program, task, "--model", model, "--dataset", data, *words]

        runs = {"swift-lockstep, no flags": command(OURS, "rlhf", pairs, 1, per_step)}
        if not options.short:
            runs["swift-lockstep, SFT on both sides"] = command(OURS, "sft", chats, 1, 2 * per_step)
            for batch in (1, 4):
                trl = [sys.executable, __file__, "trl", model, pairs, dtype, batch, per_step, steps]
                runs[f"TRL, no gradient checkpointing, batch {batch}"] = trl
        for name, (batch, flags) in PEER_RUNS["cpu" if on_cpu else "gpu"].items() if options.peer else ():
            runs[f"ms-swift, {name}"] = command(options.peer, "rlhf", pairs, batch, per_step, f"{flags} {theirs}")

        print("| Run | Seconds per step | First step | Peak GiB |\n|---|---|---|---|")
        for index, (name, words) in enumerate(runs.items()):
            times, lines = step_times(words, folder / str(index))
            seconds, memory = (times[steps - 1] - times[warm_up - 1]) / (steps - warm_up), lines[-1].get("memory(GiB)")
            print(f"| {name} | {seconds:.2f} | {times[0]:.1f} s | {memory or ''} |", flush=True)
    if options.short:
        print(f"\n{seconds:.2f} s per step of {per_step} pairs, first step after {times[0]:.1f} s, peak {memory} GiB")


if __name__ == "__main__":
    train_with_trl(*sys.argv[2:]) if sys.argv[1:2] == ["trl"] else main()
