"""The flags of `swift infer` and `swift deploy`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from swift.config.constraints import ConstraintFlags
from swift.config.data import ReadingFlags
from swift.config.errors import UsageError
from swift.config.flags import (
    Flags,
    answers_flag,
    needless,
    neutral_flag,
    rounding_flag,
    tokens_flag,
    unsupported,
    validation_flag,
    weights_flag,
)
from swift.config.launch import LaunchFlags
from swift.config.model import FOUR_BIT_FLAGS, ModelFlags
from swift.config.pooling.infer import PooledOutputFlags

_BACKENDS = "the backends are transformers and vllm"


@dataclass(frozen=True, kw_only=True)
class TrainedFlags(ModelFlags):
    """Trained weights"""

    adapters: tuple[str, ...] = answers_flag(
        (), "LoRA folders, or NAME=FOLDER. infer compares several.", aliases=("lora_modules", "adapter_name_or_path")
    )
    ckpt_dir: str | None = answers_flag(None, "A checkpoint of either kind: an adapter, or a whole model.")
    load_args: bool = answers_flag(True, "Take the base model, its precision and the prompt's settings from args.json.")
    merge_lora: bool = rounding_flag(False, "Merge the adapter into its base model, in <adapter>-merged.")
    # These are unset by default, since a checkpoint's args.json supplies them.
    bnb_4bit_quant_type: Literal["nf4", "fp4"] | None = weights_flag(  # type: ignore[assignment]
        None, "The 4-bit number format. Unset: as in training, or else nf4."
    )
    bnb_4bit_use_double_quant: bool | None = weights_flag(  # type: ignore[assignment]
        None, "Quantize the scales too. Unset: as in training, or else true."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.model or self.adapters or self.ckpt_dir or getattr(self, "checkpoints", ())):
            raise UsageError("Give --model, or --adapters with a checkpoint's folder.")


@dataclass(frozen=True, kw_only=True)
class SamplingFlags(Flags):
    """Answers"""

    max_new_tokens: int | None = answers_flag(None, "Token limit of an answer. Unset: the context's.", at_least=1)
    temperature: float | None = answers_flag(None, "0 is greedy. Unset: as in generation_config.json.", at_least=0)
    top_k: int | None = answers_flag(None, "0 keeps all tokens. Unset: as in generation_config.json.", at_least=-1)
    top_p: float | None = answers_flag(None, "Nucleus sampling. Unset: as in generation_config.json.", above=0)
    repetition_penalty: float | None = answers_flag(None, "1 is off. Unset: as in generation_config.json.", above=0)
    stop_words: tuple[str, ...] = answers_flag((), "More strings that end an answer. `infer` keeps them in the answer.")
    enable_thinking: bool | None = answers_flag(None, "For the chat template. Unset: as trained, or its default.")
    separate_reasoning: bool = answers_flag(False, "Move <think> text from the answer into reasoning_content.")
    reasoning_parser: str | None = answers_flag(
        None, "Any name turns on separate_reasoning, with the model's markers.", aliases=("vllm_reasoning_parser",)
    )
    max_length: int | None = answers_flag(None, "Token limit of a prompt. Unset: the model's limit.", at_least=1)
    truncation_strategy: Literal["delete", "left", "right"] = answers_flag(
        "delete", "A prompt over max_length gets an error, or is cut on that side."
    )
    seed: int = answers_flag(42, "Sampling seed. `infer` derives one per row from it.", at_least=0)
    num_beams: int = unsupported("there is no beam search", harmless=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.top_p or 0) > 1:
            raise UsageError(f"--top_p takes a value of at most 1, not {self.top_p}.")

    @property
    def separates_reasoning(self) -> bool:
        return self.separate_reasoning or bool(self.reasoning_parser)


@dataclass(frozen=True, kw_only=True)
class VllmFlags(Flags):
    """vLLM"""

    vllm_executable: str | None = neutral_flag(None, "The vllm command, from any environment; also SWIFT_VLLM.")
    vllm_tensor_parallel_size: int = rounding_flag(
        1, "Tensor parallel GPUs per replica.", aliases=("tensor_parallel_size",), at_least=1
    )
    vllm_pipeline_parallel_size: int = neutral_flag(
        1, "Pipeline parallel stages.", aliases=("pipeline_parallel_size",), at_least=1
    )
    vllm_data_parallel_size: int | None = neutral_flag(
        None, "Replicas. Unset: as many as fit.", aliases=("data_parallel_size",), at_least=1
    )
    vllm_gpu_memory_utilization: float | None = neutral_flag(
        None, "Share of each GPU. Unset: vLLM's default.", aliases=("gpu_memory_utilization", "vllm_gpu_util"), above=0
    )
    vllm_max_model_len: int | None = answers_flag(
        None, "Context length. Unset: max_model_len, or the model's.", aliases=("vllm_maxlen",), at_least=2
    )
    vllm_max_num_seqs: int = rounding_flag(256, "Most rows at once in vLLM.", aliases=("max_num_seqs",), at_least=1)
    vllm_enforce_eager: bool = rounding_flag(False, "Neither compile nor use CUDA graphs.", aliases=("enforce_eager",))
    vllm_limit_mm_per_prompt: Mapping[str, Any] | None = validation_flag(
        None, 'Most media in a prompt, as in {"image": 2}.', aliases=("limit_mm_per_prompt",)
    )
    vllm_enable_prefix_caching: bool | None = rounding_flag(
        None, "Reuse the KV cache of shared prefixes. Unset: vLLM's default.", aliases=("enable_prefix_caching",)
    )
    vllm_disable_custom_all_reduce: bool = rounding_flag(
        False, "Use only NCCL for all-reduce.", aliases=("disable_custom_all_reduce",)
    )
    vllm_engine_kwargs: Mapping[str, Any] | None = rounding_flag(None, '`vllm serve` flags: {"block_size": 32}.')


@dataclass(frozen=True, kw_only=True)
class EngineFlags(VllmFlags):
    """Engines"""

    infer_backend: Literal["transformers", "vllm"] = rounding_flag(
        "transformers", "The engine that generates.", spellings={"pt": "transformers", "huggingface": "transformers"}
    )
    max_batch_size: int = rounding_flag(128, "Most rows at once with transformers, as memory allows.", at_least=1)
    max_restarts: int = neutral_flag(3, "Restarts of an engine that dies or stalls.", at_least=0)
    output_dir: str | None = neutral_flag(None, "Folder for engine logs. Unset: a temporary one, kept after a fault.")
    dry_run: bool = neutral_flag(False, "Check flags and layout, and print the plan. It needs only config.json.")
    vllm_max_lora_rank: int | None = needless("the limit is set from the adapter")
    device_map: str | None = needless("each replica has its own GPUs, and a single one spreads the layers over all")
    sglang_tp_size: int | None = unsupported(_BACKENDS)
    sglang_context_length: int | None = unsupported(_BACKENDS)
    lmdeploy_tp: int | None = unsupported(_BACKENDS, aliases=("tp",))


@dataclass(frozen=True, kw_only=True)
class ServingFlags(LaunchFlags, EngineFlags, PooledOutputFlags, SamplingFlags, ReadingFlags, TrainedFlags):
    """What `infer` and `deploy` share."""

    stall_timeout: float = neutral_flag(180.0, "Seconds without progress before an engine is ended.", above=0)
    ddp_timeout: float = neutral_flag(1800.0, "Seconds that an engine may take to start, even if working.", above=0)
    use_chat_template: bool | None = tokens_flag(  # type: ignore[assignment]
        None, "False joins the messages as raw text. Unset: as in training, or else true."
    )

    serves_clients = False

    @property
    def context_length(self) -> int | None:
        return (self.on_vllm and self.vllm_max_model_len) or self.max_model_len

    @property
    def on_vllm(self) -> bool:
        return self.infer_backend == "vllm"

    @property
    def admits_images(self) -> bool:
        return not self.on_vllm or str((self.vllm_limit_mm_per_prompt or {}).get("image")) != "0"

    def idle_flags(self) -> list[str]:
        vllm_flags = [name for name in vars(self) if name.startswith("vllm_") and name != "vllm_max_lora_rank"]
        return super().idle_flags() + self.without_effect(
            (not self.on_vllm, "without --infer_backend vllm", " ".join(vllm_flags)),
            (self.on_vllm, "with vLLM, which chooses its own kernels", "attn_impl experts_impl"),
            (self.on_vllm, "with vLLM; see --vllm_max_num_seqs", "max_batch_size"),
            (self.on_vllm, "with vLLM, which quantizes in its own way", FOUR_BIT_FLAGS),
            (self.temperature == 0, "with --temperature 0", "top_k top_p seed"),
            (not self.adapters and not self.ckpt_dir, "without an adapter", "merge_lora"),
            (True, "in inference", "min_ranks"),
        )


@dataclass(frozen=True, kw_only=True)
class InferArguments(ConstraintFlags, ServingFlags):
    """Rows and results"""

    val_dataset: tuple[str, ...] = answers_flag((), "The rows to answer. Unset: a chat in the terminal.")
    val_dataset_sample: int | None = answers_flag(None, "Answer only this many rows, drawn by data_seed.", at_least=1)
    load_data_args: bool = answers_flag(False, "Answer training's validation rows.", aliases=("load_dataset_config",))
    result_path: str | None = neutral_flag(None, "Unset: infer_result/<time>.jsonl, in the checkpoint or result/.")
    retry_failed: bool = neutral_flag(False, "Ask again the rows whose lines in the result file have an error.")
    metric: tuple[str, ...] | None = neutral_flag(
        None, "Scores: acc, exact_match, rouge, bleu, nlg, json, tool_call, a reward of GRPO, or a plug-in's metric."
    )
    checkpoints: tuple[str, ...] = neutral_flag(
        (), "Compare these adapters or whole models. A run folder stands for all of its checkpoints."
    )
    compare_base: bool = neutral_flag(False, "Also answer with the model that was fine-tuned, and compare.")
    logprobs: bool = answers_flag(False, "Record each token's log-probability.")
    top_logprobs: int = answers_flag(0, "Also record this many likeliest tokens.", at_least=0, below=21)
    stream: bool | None = neutral_flag(None, "Print answers as they come, one row at a time. Unset: only in a chat.")
    write_batch_size: int | None = needless("each answer is written as it finishes")
    remove_unused_columns: bool | None = needless("a row's other columns are always kept")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric is not None and len(names := self.metrics) < 2:  # Programs read one name back as a string.
            object.__setattr__(self, "metric", None if names in ((), ("none",), ("None",), ("null",)) else names[0])

    @property
    def metrics(self) -> tuple[str, ...]:
        given: str | tuple[str, ...] = self.metric or ()
        return (given,) if isinstance(given, str) else given

    @property
    def compares(self) -> bool:
        return len(self.adapters) > 1 or bool(self.checkpoints) or self.compare_base

    def idle_flags(self) -> list[str]:
        row_flags = "val_dataset_sample result_path metric logprobs top_logprobs columns encoding strict data_seed"
        return super().idle_flags() + self.without_effect(
            (not self.val_dataset and not self.load_data_args, "in a chat", f"{row_flags} retry_failed"),
            (not self.logprobs, "without --logprobs", "top_logprobs"),
            (self.val_dataset, "beside --val_dataset", "load_data_args"),
        )


@dataclass(frozen=True, kw_only=True)
class DeployArguments(ServingFlags):
    """The server"""

    host: str = neutral_flag("127.0.0.1", "The address to listen at; 0.0.0.0 for all.")
    port: int | None = neutral_flag(None, "The port; also API_PORT. Unset: 8000.", at_least=0, below=65536)
    served_model_name: str | None = neutral_flag(None, "The model's id in requests. Unset: the last part of its name.")
    api_key: str | None = neutral_flag(None, "Bearer key of all routes but /health; API_KEY is safer.", secret=True)
    max_logprobs: int = neutral_flag(20, "Largest top_logprobs of a request.", at_least=0, below=21)
    max_queue: int = neutral_flag(1024, "Answers that may queue. More get 429.", at_least=0)
    max_request_mb: float = neutral_flag(32.0, "Largest request in MiB. More gets 413.", above=0)
    allow_media_urls: bool = neutral_flag(False, "Let requests make this machine fetch images by URL.")
    verbose: bool = neutral_flag(True, "Print a line for each request, without its text.")
    log_interval: int | None = needless("/metrics has the statistics")

    serves_clients = True

    def idle_flags(self) -> list[str]:
        row_flags = "columns encoding strict data_seed seed"
        return super().idle_flags() + self.without_effect((True, "on a server", row_flags))
