"""`swift preview`: rows as the model will see them."""

import dataclasses
import os
import tempfile
from array import array
from contextlib import closing
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from swift.config.data import DataFlags
from swift.config.model import ModelFlags
from swift.config.train import PreviewArguments
from swift.llm.data.chat.labels import marked_pieces
from swift.llm.data.rows import Row
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.inputs import check_files
from swift.llm.data.store.prepare import Preparation
from swift.llm.data.store.request import DataRequest, StreamLimit
from swift.llm.model.loading.preprocessor import Preprocessor
from swift.llm.model.loading.source import find_model
from swift.llm.model.settings import SourceSettings
from swift.llm.tasks.base import Task
from swift.pipelines.terminal import Terminal
from swift.system.text import json_line, printable

_STREAMED_ROWS = 1000
_BINS, _BAR = 10, 40
_MODEL_FLAGS = "model model_revision trust_remote_code external_plugins chat_template new_special_tokens rope_scaling"
_LENGTH_FLAGS = "max_model_len max_pixels model_kwargs json rows rlhf_type"
_TASK_FLAGS = "task_type num_labels class_names problem_type"
_ORDER_FLAGS = (
    "dataset_shuffle train_dataloader_shuffle dataloader_drop_last dataloader_num_workers load_from_cache_file"
)


def preview(args: PreviewArguments, task: Task[Any]) -> None:
    with Terminal() as terminal, tempfile.TemporaryDirectory() as scratch:
        _report_unused(args, terminal)
        check_files(data := args.settings(DataSettings), task)
        source = find_model(args.settings(SourceSettings), with_weights=False)
        source = dataclasses.replace(source, pooling=task.pooling)
        with terminal.divert(Path(os.devnull)):
            preprocessor = Preprocessor.of(source, args.media_limits, args.use_chat_template)
            max_length = preprocessor.max_length(args.max_length or args.max_model_len)
            if limit := StreamLimit(_STREAMED_ROWS) if args.streaming and not args.json else None:
                terminal.notice(f"With --streaming, at most the first {_STREAMED_ROWS:,} rows are looked at.")
            tokenizer, vision = preprocessor.tokenizer, preprocessor.vision
            request = DataRequest(data, task, tokenizer, max_length, Path(scratch), vision=vision, limit=limit)
            preparation = Preparation(request)
            lengths, trained = array("q"), 0
            with closing(preparation.rows()) as rows:
                for _, row in rows:
                    if args.json:
                        terminal.out.file.write(json_line(_as_json(row, task, tokenizer)))
                    elif len(lengths) < args.rows:
                        terminal.out.print(_shown(row, task, tokenizer))
                    lengths.append(sum(map(len, row.sequences)))
                    trained += sum(int(sequence.trained.sum()) for sequence in row.sequences)
        terminal.out.file.flush()
        dropped = "".join(f"; {count:,} dropped ({reason})" for reason, count in preparation.dropped.items())
        count = f"{trained:,} {'texts' if task.pooling else 'trained'}"
        summary = f"{len(lengths):,} usable rows, {sum(lengths):,} tokens, {count}{dropped}"
        (terminal.err if args.json else terminal.out).print("\n".join([*_histogram(np.array(lengths)), summary]))


def _report_unused(args: PreviewArguments, terminal: Terminal) -> None:
    for text in ModelFlags.idle_flags(args):
        terminal.notice(text)
    used = {field.name for field in dataclasses.fields(DataFlags)} - {*_ORDER_FLAGS.split(), "loss_type"}
    used |= {*_MODEL_FLAGS.split(), *_LENGTH_FLAGS.split(), *_TASK_FLAGS.split()} - ({"rows"} if args.json else set())
    others = (field.name for field in dataclasses.fields(args) if field.metadata["state"] == "works")
    if unused := args.changed(*(name for name in others if name in args.given - used)):
        terminal.notice(f"These have no effect on a preview: {' '.join(f'--{name}' for name in unused)}.")


def _as_json(row: Row, task: Task[Any], tokenizer: Any) -> dict[str, Any]:
    """Where the template rewrites the history, `text` is one sequence after the other."""

    def of_side(role: int) -> dict[str, Any]:
        pieces = marked_pieces(row.side(role), tokenizer)
        side = {"text": "".join(text for text, _ in pieces), "trained": [text for text, weight in pieces if weight]}
        weights = [float(f"{weight:g}") for _, weight in pieces if weight]
        return side | {"weights": weights} if {*weights} - {1} else side

    if task.pooling:
        texts = [tokenizer.decode(one.ids, clean_up_tokenization_spaces=False) for one in row.sequences]
        sides = {name: [*compress(texts, np.equal(row.roles, role))] for role, name in enumerate(task.role_names)}
        return {"source": row.source, "text": texts[0], **sides, **_targets(row, task)}
    others = {name: of_side(role) for role, name in enumerate(task.role_names) if role}
    return {"source": row.source, **of_side(0), **others, **_targets(row, task)}


def _targets(row: Row, task: Task[Any]) -> dict[str, Any]:
    if (spec := task.pooling) and spec.problem_type == "single_label_classification":
        return {"label": int(row.targets[0]), "class": spec.class_names[int(row.targets[0])]}
    if spec and spec.problem_type == "multi_label_classification":
        return {"classes": list(compress(spec.class_names, row.targets))}
    return dict(zip(task.target_names, row.targets, strict=False))


def _shown(row: Row, task: Task[Any], tokenizer: Any) -> Text:
    shown, targets = Text(), []
    for name, value in _targets(row, task).items():
        targets.append(f"{name} {value:g}" if isinstance(value, int | float) else printable(f"{name} {value}"))
    for role in sorted({*row.roles}):
        sequences = row.side(role).sequences
        for number, sequence in enumerate(sequences, start=1):
            part = [f"sequence {number} of {len(sequences)}"] if len(sequences) > 1 else []
            title = ", ".join([printable(row.source), *task.role_names[role : role + 1], *targets, *part])
            if task.pooling:
                shown.append(f"{title}: {len(sequence):,} tokens\n", "bold")
                shown.append(printable(tokenizer.decode(sequence.ids, clean_up_tokenization_spaces=False)) + "\n")
                continue
            shown.append(f"{title}: {len(sequence):,} tokens, {sequence.trained.sum():,} trained in [[ ]]\n", "bold")
            for text, weight in marked_pieces(Row((sequence,), row.source), tokenizer):
                shown.append(f"[[{printable(text)}]]" if weight else printable(text), "green" if weight else "dim")
                shown.append("" if weight in (0, 1) else f"x{weight:g}", "bold")
            shown.append("\n")
    return shown


def _histogram(lengths: Any) -> list[str]:
    least, width = lengths.min(), (lengths.max() - lengths.min()) // _BINS + 1
    counts = np.bincount((lengths - least) // width)
    return [f"{'tokens':>17} {'rows':>9}"] + [
        f"{f'{start:,}-{start + width - 1:,}':>17} {count:>9,} {'#' * -(-count * _BAR // counts.max())}".rstrip()
        for start, count in zip(range(least, lengths.max() + 1, width), counts, strict=True)
    ]
