"""SFT's speed on rows with a common system prompt, and on rows as long that share nothing, with and without sharing.

.venv/bin/python benchmarks/shared_prefixes.py [--steps N] [--rounds N]
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

import numpy as np
import workload
from transformers import AutoTokenizer

from swift import TrainArguments, sft_main

ROWS_PER_STEP, PREFIX, OWN, ANSWER = 8, 200, 25, 10
FLAGS = {
    "model": workload.SMOL_LM,
    "torch_dtype": "float32",
    "use_cpu": True,
    "lora_rank": 16,
    "lora_dropout": 0.05,
    "gradient_accumulation_steps": ROWS_PER_STEP,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
# Each run says whether its rows have one system prompt, and gives --share_prefixes.
RUNS = {
    "A common system prompt": (True, None),
    "Nothing in common": (False, None),
    "Nothing in common, --share_prefixes false": (False, False),
}


def write_rows(path: Path, rows: int, common: bool) -> Path:
    """The template's own tokens count: those before the question as the prefix, and the others as a row's own."""
    tokenizer, rng = AutoTokenizer.from_pretrained(workload.SMOL_LM), np.random.default_rng(0)

    def words(count: int) -> str:
        return " ".join(["the", *rng.choice(workload.WORDS, count - 1)])

    def chat(*texts: str) -> list[dict[str, str]]:
        return [
            {"role": role, "content": text} for role, text in zip(("system", "user", "assistant"), texts, strict=True)
        ]

    ids = tokenizer.apply_chat_template(chat("the", "of", "the"), return_dict=False)
    question_start = ids.index(tokenizer.convert_tokens_to_ids("of"))
    system_words, question_words = PREFIX - question_start + 1, OWN - ANSWER - (len(ids) - question_start - 2)
    system = words(system_words)
    with path.open("w") as file:
        for row in range(rows):
            question = f"{row % 10} {words(question_words - 1)}"
            messages = chat(system if common else words(system_words), question, words(ANSWER))
            file.write(json.dumps({"messages": messages}) + "\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="Steps of each run. The first is not counted.")
    parser.add_argument("--rounds", type=int, default=2, help="The runs take turns, so that a change of load hits all.")
    options = parser.parse_args()
    lines: dict[str, list[dict]] = {name: [] for name in RUNS}
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        for name, (common, share) in [*RUNS.items()] * options.rounds:
            data = write_rows(Path(scratch) / "rows.jsonl", options.steps * ROWS_PER_STEP, common)
            flags = {"dataset": data, "max_steps": options.steps, "share_prefixes": share, "output_dir": scratch}
            lines[name] += sft_main(TrainArguments(**FLAGS, **flags))["log_history"][1:]
    speeds = {name: median(line["tokens_per_second"] for line in own) for name, own in lines.items()}
    print("| Run | Tokens per second | Tokens saved |\n|---|---|---|")
    for name, speed in speeds.items():
        print(f"| {name} | {speed:,.0f} | {median(line['shared_tokens'] for line in lines[name]):.0%} |")
    common, separate, turned_off = speeds.values()
    print(f"\nA common system prompt: {common / separate:.2f} times the speed of rows that share nothing.")
    print(f"Rows that share nothing: {separate / turned_off:.2f} times their speed with sharing turned off.")


if __name__ == "__main__":
    main()
