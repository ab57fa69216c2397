"""Tokens a second and time to the first step, against ms-swift, on the same rows, precision and LoRA settings.

    .venv/bin/python benchmarks/speed.py cpu|1.7B|8B --peer OTHER_VENV/bin/swift [--plot FILE] [--short]

Both are timed from outside, by when each step's line reaches logging.jsonl.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import workload

from swift.llm.model.loading.source import find_model

OURS = Path(sys.executable).with_name("swift")
LIMIT = 3600
BOTH = (
    "--tuner_type lora --lora_rank 16 --lora_alpha 32 --lora_dropout 0.05 --max_length 4096 --logging_steps 1 "
    "--save_strategy no --dataset_shuffle false --train_dataloader_shuffle false --add_version false"
)
LEAN = "--use_liger_kernel true --padding_free true --attn_impl flash_attn"
# Each run's rows in a pass, and its flags.
OUR_RUNS = {
    "cpu": {"no flags": (1, "")},
    "gpu": {
        "no flags": (1, ""),
        "compiled": (1, "--torch_compile true"),
        "saving memory": (1, "--gradient_checkpointing"),
    },
}
PEER_RUNS = {
    "cpu": {
        "no flags": (1, ""),
        "no recomputing": (1, "--gradient_checkpointing false"),
        "no recomputing, batch 2": (2, "--gradient_checkpointing false"),
    },
    "1.7B": {"saving memory": (32, LEAN), "no recomputing": (16, f"{LEAN} --gradient_checkpointing false")},
    "8B": {"saving memory": (32, LEAN)},
}


@dataclass(frozen=True)
class Setting:
    rows_per_step: int
    scale: float
    warm_up: int
    steps: int
    flags: str


CPU = Setting(8, 0.25, 1, 5, "--torch_dtype float32 --use_cpu true")
GPU = Setting(32, 1.0, 6, 26, "--torch_dtype bfloat16")


def step_times(
    command: list[object], folder: Path, variables: dict[str, str] | None = None
) -> tuple[list[float], list[dict]]:
    """Seconds from the launch to each step's line, and the lines."""
    began, times, log = time.monotonic(), [], folder / "logging.jsonl"
    folder.mkdir()
    with (folder / "output.txt").open("w") as output:
        words = [*map(str, command), "--output_dir", str(folder)]
        job = subprocess.Popen(words, stdout=output, stderr=output, env=os.environ | (variables or {}))
    while time.monotonic() - began < LIMIT:
        ended = job.poll() is not None
        lines = (
            [line for line in map(json.loads, log.read_text().split("\n")[:-1]) if "loss" in line]
            if log.exists()
            else []
        )
        times += [time.monotonic() - began] * (len(lines) - len(times))
        if ended and job.returncode == 0:
            return times, lines
        if ended:
            break
        time.sleep(0.02)
    job.kill()
    raise SystemExit((folder / "output.txt").read_text()[-2000:])


def count_tokens(model: Path, data: Path, rows: slice) -> int:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [json.loads(line)["messages"] for line in data.read_text().splitlines()[rows]]
    return sum(map(len, tokenizer.apply_chat_template(chats, return_dict=False)))


def plot(speeds: dict[str, float], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.45 * len(speeds) + 1), layout="tight")
    axes = figure.subplots()
    colours = ["tab:blue" if name.startswith("swift-lockstep") else "silver" for name in speeds]
    axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="%.0f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="tokens a second", title=title)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=PEER_RUNS)
    parser.add_argument("--peer", type=Path, help="ms-swift's command. Without it, only ours runs.")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--short", action="store_true", help="Only our run without flags, and fewer steps on a GPU.")
    options = parser.parse_args()
    if options.short and options.peer:
        parser.error("--short leaves out the peer, so it cannot be given with --peer")
    on_cpu = options.size == "cpu"
    setting, speeds = CPU if on_cpu else GPU, {}
    theirs = f"--model_type {'llama' if on_cpu else 'qwen3'} --template chatml --check_model false"
    theirs += " --fp16 false --bf16 false" * on_cpu  # It would take float32 to mean mixed precision.
    runs = {f"swift-lockstep, {name}": (OURS, *run) for name, run in OUR_RUNS["cpu" if on_cpu else "gpu"].items()}
    for name, (batch, flags) in PEER_RUNS[options.size].items() if options.peer else ():
        runs[f"ms-swift, {name}"] = options.peer, batch, f"{flags} {theirs}"

    if options.short:
        runs, setting = dict([next(iter(runs.items()))]), setting if on_cpu else replace(setting, warm_up=2, steps=8)

    with tempfile.TemporaryDirectory() as scratch:
        folder, model = Path(scratch), find_model(workload.SMOL_LM).folder
        model = model if on_cpu else workload.save_qwen3(options.size, folder / "model", model)
        data = workload.write_chats(folder / "rows.jsonl", setting.steps * setting.rows_per_step, setting.scale)
        tokens = count_tokens(model, data, slice(setting.warm_up * setting.rows_per_step, None))
        print("| Run | Tokens a second | First step | Peak GiB |\n|---|---|---|---|")
        for index, (name, (program, batch, flags)) in enumerate(runs.items()):
            sizes = (
                f"--per_device_train_batch_size {batch} --gradient_accumulation_steps {setting.rows_per_step // batch}"
            )
            words = f"{BOTH} {setting.flags} {sizes} --max_steps {setting.steps} {flags}".split()
            times, lines = step_times(
                [program, "sft", "--model", model, "--dataset", data, *words], folder / str(index)
            )
            speeds[name] = tokens / (times[setting.steps - 1] - times[setting.warm_up - 1])
            print(
                f"| {name} | {speeds[name]:,.0f} | {times[0]:.1f} s | {lines[-1].get('memory(GiB)', '')} |", flush=True
            )
    if options.short:
        memory = lines[-1]["memory(GiB)"]
        print(f"\n{speeds[name]:,.0f} tokens per second, first step after {times[0]:.1f} s, peak {memory} GiB")
    if options.plot:
        plot(speeds, "SmolLM2-135M on CPUs" if on_cpu else f"Qwen3 {options.size}", options.plot)


if __name__ == "__main__":
    main()
