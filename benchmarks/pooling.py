"""The speed of embedding and reranker training on a CPU, against ms-swift and sentence-transformers.

    .venv/bin/python benchmarks/pooling.py --peer OTHER_VENV/bin/swift

All are timed from outside, by when each step's line reaches logging.jsonl.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import workload
from speed import OURS, step_times

from swift.llm.model.loading.source import find_model

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
STEPS = 4
BOTH = (
    f"--max_steps {STEPS} --lora_rank 16 --lora_dropout 0 --max_length 256 --logging_steps 1 --save_strategy no "
    "--dataset_shuffle false --train_dataloader_shuffle false --add_version false --torch_dtype float32 --use_cpu true"
)
THEIRS = "--model_type llama --template chatml --check_model false --fp16 false --bf16 false"
BEST = "--gradient_checkpointing false"


def write_rows(path: Path, rows: int, query_tokens: int, documents: int, role: str) -> Path:
    """Lengths are log-normal. Documents have a median of 32 tokens."""
    rng = np.random.default_rng(0)

    def chat(role: str, median: int) -> list[dict[str, str]]:
        length = int(np.clip(rng.lognormal(np.log(median), 0.7), 3, 160))
        return [{"role": role, "content": " ".join(rng.choice(workload.WORDS, length))}]

    with path.open("w") as file:
        for _ in range(rows * STEPS):
            first, *others = (chat(role, 32) for _ in range(documents))
            row = {"messages": chat("user", query_tokens), "positive_messages": [first], "negative_messages": others}
            print(json.dumps(row), file=file)
    return path


def train_with_sentence_transformers(name: str, data: str, per_step: str, _: str, out: str) -> None:
    import peft
    import sentence_transformers as st
    import torch
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from transformers import TrainerCallback

    class Log(TrainerCallback):
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            with Path(out, "logging.jsonl").open("a") as file:
                print(json.dumps(logs), file=file)

    model = st.SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
    if model[0].modality_config.pop("message", None):  # The decoder reads raw text, and trains an adapter.
        model.add_adapter(peft.LoraConfig(r=16, target_modules="all-linear"))
    rows = [
        {"anchor": row["messages"], "positive": row["positive_messages"][0], "negative": row["negative_messages"][0]}
        for row in map(json.loads, Path(data).read_text().splitlines())
    ]
    texts = Dataset.from_list([{name: chat[0]["content"] for name, chat in row.items()} for row in rows])
    options = {"max_steps": STEPS, "logging_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": True}
    args = st.SentenceTransformerTrainingArguments(out, per_device_train_batch_size=int(per_step), **options)
    loss = MultipleNegativesRankingLoss(model, scale=10)
    st.SentenceTransformerTrainer(model, args, texts, loss=loss, callbacks=[Log()]).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="ms-swift's command. Without it, ms-swift does not run.")
    parser.add_argument("--only", default="", help="A regular expression that the names of the runs must match.")
    peer, only = (options := parser.parse_args()).peer, options.only
    decoder, encoder = find_model(workload.SMOL_LM).folder, find_model(MINI_LM).folder

    def command(program: Path, model: Path, data: Path, batch: int, rows: int, flags: str) -> list[object]:
        sizes = f"--per_device_train_batch_size {batch} --gradient_accumulation_steps {rows // batch}"
        return [program, "sft", "--model", model, "--dataset", data, *f"{BOTH} {sizes} {flags}".split()]

    with tempfile.TemporaryDirectory() as scratch:
        few, many = (write_rows(Path(scratch, f"{rows}.jsonl"), rows, 10, 2, "user") for rows in (16, 64))
        lists = write_rows(Path(scratch, "lists.jsonl"), 2, 24, 8, "assistant")
        embed = "--task_type embedding --loss_type infonce --use_chat_template false"
        rerank = "--task_type reranker --loss_type listwise_reranker --system Rank."
        library = [sys.executable, __file__, "library"]
        runs = {
            "Embedding, decoder: swift-lockstep": command(OURS, decoder, few, 16, 16, embed),
            "Embedding, decoder: sentence-transformers": [*library, decoder, few, 16],
            "Embedding, decoder: ms-swift": peer and command(peer, decoder, few, 16, 16, f"{embed} {THEIRS} {BEST}"),
            "Embedding, encoder: swift-lockstep": command(OURS, encoder, many, 64, 64, f"{embed} --tuner_type full"),
            "Embedding, encoder: sentence-transformers": [*library, encoder, many, 64],
            "Reranker: swift-lockstep": command(OURS, decoder, lists, 1, 2, rerank),
            "Reranker: ms-swift": peer and command(peer, decoder, lists, 1, 2, f"{rerank} {THEIRS} {BEST}"),
        }
        print("| Run | Seconds per step |\n|---|---|")
        for index, (name, words) in enumerate(runs.items()):
            if words and re.search(only, name):
                times, _ = step_times(words, Path(scratch, str(index)))
                print(f"| {name} | {(times[STEPS - 1] - times[0]) / (STEPS - 1):.2f} |", flush=True)


if __name__ == "__main__":
    train_with_sentence_transformers(*sys.argv[2:]) if sys.argv[1:2] == ["library"] else main()
