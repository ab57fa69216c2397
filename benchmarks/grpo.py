"""GRPO's speed against ms-swift and TRL, and where our steps spend their time.

    .venv/bin/python benchmarks/grpo.py --peer OTHER_VENV/bin/swift [--prompts N] [--short]

All are timed from outside, by when each step's line reaches logging.jsonl.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import workload
from dpo import BOTH, FAST, TEMPLATE_TOKENS
from speed import OURS, step_times

from swift.llm.model.loading.source import find_model

PROMPT, GROUP, COMPLETION, WARM_UP, STEPS = 130, 8, 32, 1, 5
QUESTION = "Write a long story that uses these words:"
GRPO = f"--rlhf_type grpo --reward_funcs repetition --repetition_n_grams 1 --max_completion_length {COMPLETION}"
THEIRS = "--model_type llama --template chatml --check_model false --fp16 false --bf16 false --report_to none"
STAGES = ("sampling", "rewards", "training", "weight_update")


def write_rows(path: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(count):
            words = rng.choice(workload.WORDS, int(rng.uniform(0.9, 1.1) * (PROMPT - TEMPLATE_TOKENS - 9)))
            asked = {"system": "Answer.", "user": " ".join([QUESTION, *words])}
            print(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in asked.items()]}), file=file
            )
    return path


def train_with_trl(model: str, data: str, per_step: str, _: str, out: str) -> None:
    import peft
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    class Log(TrainerCallback):
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            with Path(out, "logging.jsonl").open("a") as file:
                print(json.dumps(logs), file=file)

    def variety(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
        return [float(len({*chat[0]["content"].split()})) for chat in completions]

    rows = [{"prompt": json.loads(line)["messages"]} for line in Path(data).read_text().splitlines()]
    config = trl.GRPOConfig(
        out,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=GROUP,
        gradient_accumulation_steps=int(per_step) // GROUP,
        max_completion_length=COMPLETION,
        beta=0.04,
        temperature=0.9,
        loss_type="grpo",
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trl.GRPOTrainer(model, variety, config, Dataset.from_list(rows), peft_config=lora, callbacks=[Log()]).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="ms-swift's command. Without it, ms-swift does not run.")
    parser.add_argument("--prompts", type=int, default=1, help=f"Prompts per step, each with {GROUP} completions.")
    parser.add_argument("--short", action="store_true", help="Leave out TRL.")
    options = parser.parse_args()
    per_step, model = options.prompts * GROUP, find_model(workload.SMOL_LM).folder

    with tempfile.TemporaryDirectory() as scratch:
        data = write_rows(Path(scratch, "prompts.jsonl"), STEPS * options.prompts)

        def command(program: Path, batch: int, flags: str = "") -> list[object]:
            sizes = f"--per_device_train_batch_size {batch} --gradient_accumulation_steps {per_step // batch}"
            words = f"{BOTH} {GRPO} {sizes} --max_steps {STEPS} --torch_dtype float32 --use_cpu true {flags}"
            return [program, "rlhf", "--model", model, "--dataset", data, *words.split()]

        runs = {"swift-lockstep, no flags": command(OURS, 1)}
        if not options.short:
            runs[f"TRL, no gradient checkpointing, batch {GROUP}"] = [
                sys.executable,
                __file__,
                "trl",
                model,
                data,
                per_step,
            ]
        for batch in (2, GROUP) if options.peer else ():
            runs[f"ms-swift, no gradient checkpointing, batch {batch}"] = command(
                options.peer, batch, f"{FAST} {THEIRS}"
            )

        print("| Run | Seconds per step | First step | Tokens per completion |\n|---|---|---|---|")
        logs = []
        for index, (name, words) in enumerate(runs.items()):
            times, lines = step_times(words, Path(scratch, str(index)))
            logs.append(lines[WARM_UP:STEPS])
            seconds = (times[STEPS - 1] - times[WARM_UP - 1]) / (STEPS - WARM_UP)
            length = fmean(line["completions/mean_length"] for line in logs[-1])
            print(f"| {name} | {seconds:.2f} | {times[0]:.1f} s | {length:.1f} |", flush=True)
    spent = {stage: fmean(line[f"time/{stage}"] for line in logs[0]) for stage in STAGES}
    print("\n" + ", ".join(f"{stage} {own:.2f} s ({own / sum(spent.values()):.1%})" for stage, own in spent.items()))


if __name__ == "__main__":
    train_with_trl(*sys.argv[2:]) if sys.argv[1:2] == ["trl"] else main()
