"""The longest row on which `swift pt` takes a step, with a random Qwen3 on GPUs or with SmolLM2 on CPUs.

    .venv/bin/python benchmarks/longest_row.py cpu|1.7B|8B [--least TOKENS] [--most TOKENS] [flags of swift pt]

The length doubles until a row is refused for its memory, and the gap is then halved twice. Arctic Long Sequence
Training reports 500,000 tokens for Llama 8B on one H100 (arXiv 2506.13996).
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import workload
from speed import OURS, step_times

from swift.llm.model.loading.source import find_model

FLAGS = "--max_steps 1 --gradient_accumulation_steps 1 --save_strategy no --add_version false --report_to none"
HALVINGS = 2


def save_model(size: str, folder: Path, positions: int) -> Path:
    small = find_model(workload.SMOL_LM).folder
    shutil.copytree(small, folder) if size == "cpu" else workload.save_qwen3(size, folder, small)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": positions}))
    return folder


def trains(model: Path, tokens: int, flags: list[str]) -> bool:
    """Any other failure than a refusal for memory ends the benchmark."""
    data, text = model.with_name("row.jsonl"), " ".join(np.resize(workload.WORDS, tokens - 1))
    data.write_text(json.dumps({"text": text}) + "\n")
    command = [OURS, "pt", "--model", model, "--dataset", data, "--max_length", tokens, *FLAGS.split(), *flags]
    try:
        _, (line,) = step_times(command, model.with_name(str(tokens)))
    except SystemExit as failure:
        if "does not fit in memory" not in " ".join(str(failure).split()):
            raise
        print(f"| {tokens:,} | does not fit | |", flush=True)
        return False
    print(f"| {tokens:,} | {line['train_speed(s/it)']:.1f} s | {line['memory(GiB)']} |", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("size", choices=["cpu", *workload.QWEN3])
    parser.add_argument("--least", type=int, default=2**15)
    parser.add_argument("--most", type=int, default=2**20)
    options, flags = parser.parse_known_args()
    flags += ["--use_cpu", "true"] if options.size == "cpu" else []
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(options.size, Path(scratch, "model"), options.most)
        print("| Tokens | Step | Peak GiB |\n|---|---|---|")
        longest, tokens = 0, options.least
        while tokens <= options.most and trains(model, tokens, flags):
            longest, tokens = tokens, 2 * tokens
        for _ in range(HALVINGS if longest and tokens <= options.most else 0):
            middle = (longest + tokens) // 2
            longest, tokens = (middle, tokens) if trains(model, middle, flags) else (longest, middle)
    print(f"\nThe longest row that trained has {longest:,} tokens")


if __name__ == "__main__":
    main()
