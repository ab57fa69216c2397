"""Tells from a model's small files whether it gives text, a class, a vector or a score. It imports no transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from swift.config.model import TaskType
from swift.config.pooling.spec import PoolingSpec
from swift.llm.infer.trained import Adapter
from swift.llm.model.config import is_classifier
from swift.llm.model.loading.pooling_files import saved_spec
from swift.system.files import read_json


@dataclass(frozen=True)
class ModelKind:
    task_type: TaskType
    outputs: int  # The weights hold a classifier with this many outputs, or none.
    saved: PoolingSpec | None  # Training has recorded this for the task type.
    is_reward_model: bool

    @classmethod
    def of(cls, folder: Path, adapter: Adapter | None, recorded: Mapping[str, Any], named: TaskType | None) -> Self:
        """`recorded` is the checkpoint's `args.json`, and `named` is the value of --task_type."""
        config, saved = read_json(folder / "config.json"), saved_spec(adapter.folder if adapter else folder)
        outputs = (adapter and adapter.outputs) or _outputs(config)
        trained = recorded.get("task_type") if recorded.get("task_type") in get_args(TaskType) else None
        # All encoders' classifiers have BERT in their names or an embedding for token types.
        is_encoder = "bert" in config.get("model_type", "") or "type_vocab_size" in config
        is_plain = not (saved or is_encoder or trained == "reranker" or "sentence_transformers" in config)
        is_reward_model = outputs == 1 and is_plain
        if saved:
            own: TaskType = saved.task_type
        elif is_reward_model and (trained != "seq_cls" or recorded.get("rlhf_type") == "rm"):
            own = "reranker"
        elif trained not in (None, "causal_lm"):
            own = trained
        elif outputs:
            own = "reranker" if outputs == 1 and config.get("problem_type") != "regression" else "seq_cls"
        else:
            own = "causal_lm" if adapter and adapter.config.get("task_type") == "CAUSAL_LM" else _by_modules(folder)
        task_type = named or own
        return cls(task_type, outputs, saved if task_type == own else None, is_reward_model)


def _outputs(config: Mapping[str, Any]) -> int:
    """transformers leaves two numbered classes out of the file, since they are its default."""
    return len(config.get("id2label") or "01") if is_classifier(config.get("architectures")) else 0


def _by_modules(folder: Path) -> TaskType:
    modules = path.read_bytes() if (path := folder / "modules.json").is_file() else b""
    return "embedding" if b'Pooling"' in modules else "generative_reranker" if b"LogitScore" in modules else "causal_lm"
