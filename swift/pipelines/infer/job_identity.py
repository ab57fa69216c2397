"""Decides which commands are the same inference job, and so may continue one result file."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict

from swift.config.infer import InferArguments
from swift.config.pooling.spec import PoolingSpec
from swift.llm.data.store.cache import file_identity
from swift.llm.data.store.inputs import read_system_prompt
from swift.llm.infer.batch.questions import Questions
from swift.llm.infer.trained import Adapter, weights_identity
from swift.llm.model.loading.source import find_model
from swift.llm.model.settings import SourceSettings

_COUNTED_INDIRECTLY = """
    model model_revision adapters ckpt_dir load_args external_plugins val_dataset load_data_args system chat_template
    max_pixels model_kwargs quant_method quant_bits separate_reasoning reasoning_parser
    bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype
"""
"""These flags count by what they lead to, such as a file's content, so that the file may move."""
_ALWAYS_RECORDED = """
    max_new_tokens temperature top_k top_p repetition_penalty stop_words seed enable_thinking max_length
    truncation_strategy use_chat_template agent_template logprobs top_logprobs columns encoding val_dataset_sample
    data_seed bits rope_scaling torch_dtype max_model_len vllm_max_model_len new_special_tokens
"""
"""Format 1 records these even at their defaults. Any newer flag is left out there, so that older files still match."""


def job_identity(
    flags: InferArguments, adapters: tuple[Adapter, ...], questions: Questions, spec: PoolingSpec | None = None
) -> dict[str, str]:
    """Hashes each fact that decides the answers. The backend and the devices may change when a job is continued."""
    declared = flags.changed(*flags.affecting("answers", "tokens", "weights", "order"))
    names = _ALWAYS_RECORDED.split() + [name for name in declared if name not in _COUNTED_INDIRECTLY.split()]
    if flags.bits == 4:
        names += ["bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype"]
    source = find_model(flags.settings(SourceSettings))
    facts = {f"--{name}": getattr(flags, name) for name in names} | {
        "the model": weights_identity(source.folder),
        "the adapter": [weights_identity(adapter.folder) for adapter in adapters],
        "the data": [[one.sample, *map(file_identity, one.paths())] for one in questions.sources],
        "the prompt": [read_system_prompt(flags.system), source.overrides.chat_template],
        "the image limits": asdict(flags.media_limits) | {"url_timeout": 0},
    }
    if spec:
        facts["--task_type"] = asdict(spec)
    if flags.separates_reasoning:
        facts["--separate_reasoning"] = True
    return {name: _digest(value) for name, value in facts.items()}


def continues(flags: InferArguments, job: Mapping[str, str], earlier: Mapping[str, str]) -> bool:
    """Rows that failed for their length may be asked again with other limits, which change no answer that exists."""
    if flags.retry_failed and not flags.rope_scaling and earlier.get("--truncation_strategy") == _digest("delete"):
        earlier = {**earlier, **{name: job[name] for name in ("--max_length", "--truncation_strategy")}}
    return earlier == job


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
