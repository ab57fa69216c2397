"""The longest row on which `swift pt` takes a step, with a random Qwen3 on GPUs or with SmolLM2 on CPUs.

    .venv/bin/python benchmarks/longest_row.py cpu|1.7B|8B [--least TOKENS] [--most TOKENS] [--seconds S] [flags]

The length doubles until a row is refused for its memory, and the gap is then halved twice. Further flags go to
`swift pt`. Arctic Long Sequence Training reports 500,000 tokens for Llama 8B on one H100 (arXiv 2506.13996).
"""

import argparse
import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable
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


def search(fits: Callable[[int], bool], least: int, most: int, deadline: float) -> tuple[int, bool]:
    """Returns the longest row that trained, and whether a longer one was refused."""
    longest, refused, tokens, halvings = 0, 0, least, 0
    while tokens <= most:
        began = time.monotonic()
        longest, refused = (tokens, refused) if fits(tokens) else (longest, tokens)
        now = time.monotonic()
        # The next try is taken to last twice as long as this one.
        if not longest or halvings == HALVINGS or now + 2 * (now - began) > deadline:
            break
        tokens, halvings = ((longest + refused) // 2, halvings + 1) if refused else (2 * tokens, 0)
    return longest, bool(refused)


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("size", choices=["cpu", *workload.QWEN3])
    parser.add_argument("--least", type=int, default=2**15)
    parser.add_argument("--most", type=int, default=2**20)
    parser.add_argument("--seconds", type=float, default=math.inf, help="Start no try that is likely to end later.")
    options, flags = parser.parse_known_args()
    flags += ["--use_cpu", "true"] if options.size == "cpu" else []
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(options.size, Path(scratch, "model"), options.most)
        print("| Tokens | Step | Peak GiB |\n|---|---|---|")
        longest, is_limit = search(
            lambda tokens: trains(model, tokens, flags), options.least, options.most, began + options.seconds
        )
    if not longest:
        raise SystemExit(f"No row trained. Lower --least from {options.least:,}.")
    print(f"\nThe longest row that trained has {longest:,} tokens{'' if is_limit else ', and no longer one was tried'}")


if __name__ == "__main__":
    main()
