"""Trains a classifier, an embedding model and a reranker, and prints a held-out figure before and after each.

python examples/task_types.py [FOLDER]
"""

import sys
from pathlib import Path

from swift import SftArguments, sft_main

DATA = Path(__file__).parent / "data"
CATALOG = {"dataset": DATA / "catalog.csv", "learning_rate": 2e-4}
JOBS = {
    "eval_acc": {
        "task_type": "seq_cls",
        "model": "distilbert/distilbert-base-uncased",
        "dataset": DATA / "tickets.csv",
        "columns": {"ticket": "text", "team": "label"},
        "learning_rate": 1e-4,
    },
    "eval_margin": {"task_type": "embedding", "model": "sentence-transformers/all-MiniLM-L6-v2", **CATALOG},
    "eval_mrr": {
        "task_type": "reranker",
        "model": "cross-encoder/ms-marco-MiniLM-L6-v2",
        "loss_type": "listwise_reranker",
        **CATALOG,
        "num_train_epochs": 16,
    },
}


def held_out(metric: str, folder: Path, **flags: object) -> float:
    common = {"tuner_type": "full", "split_dataset_ratio": 0.2, "num_train_epochs": 4, "save_only_model": True}
    result = sft_main(SftArguments(**common | flags, output_dir=folder))
    return [line[metric] for line in result["log_history"] if metric in line][-1]


if __name__ == "__main__":
    output, lines = Path(sys.argv[1] if sys.argv[1:] else "output/task-types"), []
    for metric, flags in JOBS.items():
        folder = output / flags["task_type"]
        # A step at a rate of 0 validates the model as it is.
        before = held_out(metric, folder / "before", **flags | {"learning_rate": 0, "max_steps": 1})
        lines.append(
            f"{flags['task_type']}: {metric} {before:.3f} before, {held_out(metric, folder, **flags):.3f} after"
        )
    print(*lines, sep="\n")
