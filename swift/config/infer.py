"""The flags of `swift infer`, `swift deploy` and `swift export`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from swift.config.data import ReadingFlags
from swift.config.errors import UsageError
from swift.config.flags import Flags, flag, needless, unsupported
from swift.config.launch import LaunchFlags
from swift.config.model import OF_4_BITS, ModelFlags

_BACKENDS = "the backends are transformers and vllm"
_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?)\s*((?P<prefix>[KMG])(?P<binary>I)?)?B?")


@dataclass(frozen=True, kw_only=True)
class TrainedFlags(ModelFlags):
    """Trained weights"""

    adapters: tuple[str, ...] = flag(
        (),
        "A LoRA adapter's folder; deploy also takes several NAME=FOLDER.",
        affects="answers",
        aliases=("lora_modules", "adapter_name_or_path"),
    )
    ckpt_dir: str | None = flag(None, "A checkpoint of either kind: an adapter, or a whole model.", affects="answers")
    load_args: bool = flag(
        True, "Take the base model, its precision and the prompt's settings from args.json.", affects="answers"
    )
    merge_lora: bool = flag(False, "Merge the adapter into its base model, in <adapter>-merged.", affects="rounding")
    # These are unset by default, since a checkpoint's args.json supplies them.
    bnb_4bit_quant_type: Literal["nf4", "fp4"] | None = flag(  # type: ignore[assignment]
        None, "The 4-bit number format. Unset: as in training, or else nf4.", affects="weights"
    )
    bnb_4bit_use_double_quant: bool | None = flag(  # type: ignore[assignment]
        None, "Quantize the scales too. Unset: as in training, or else true.", affects="weights"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.model or self.adapters or self.ckpt_dir):
            raise UsageError("Give --model, or --adapters with a checkpoint's folder.")


@dataclass(frozen=True, kw_only=True)
class SamplingFlags(Flags):
    """Answers"""

    max_new_tokens: int | None = flag(
        None, "Token limit of an answer. Unset: the end of the context.", affects="answers", at_least=1
    )
    temperature: float | None = flag(
        None, "0 is greedy. Unset: as in generation_config.json.", affects="answers", at_least=0
    )
    top_k: int | None = flag(
        None, "Top-k sampling; 0 for all tokens. Unset: as in generation_config.json.", affects="answers", at_least=-1
    )
    top_p: float | None = flag(
        None, "Nucleus sampling. Unset: as in generation_config.json.", affects="answers", above=0
    )
    repetition_penalty: float | None = flag(
        None, "1 is no penalty. Unset: as in generation_config.json.", affects="answers", above=0
    )
    stop_words: tuple[str, ...] = flag(
        (), "More strings that end an answer. `infer` keeps them in the answer.", affects="answers"
    )
    enable_thinking: bool | None = flag(
        None, "Passed to the chat template. Unset: as in training, or its own default.", affects="answers"
    )
    separate_reasoning: bool = flag(
        False, "Take reasoning in <think> tags out of the answer, into reasoning_content.", affects="answers"
    )
    reasoning_parser: str | None = flag(
        None,
        "Any name turns on separate_reasoning; the markers come from the model.",
        affects="answers",
        aliases=("vllm_reasoning_parser",),
    )
    max_length: int | None = flag(
        None, "Token limit of a prompt. Unset: the model's limit.", affects="answers", at_least=1
    )
    truncation_strategy: Literal["delete", "left", "right"] = flag(
        "delete", "A prompt over max_length gets an error, or is cut on that side.", affects="answers"
    )
    seed: int = flag(42, "Sampling seed. `infer` derives one per row from it.", affects="answers", at_least=0)
    num_beams: int = unsupported("there is no beam search", harmless=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.top_p or 0) > 1:
            raise UsageError(f"--top_p takes a value of at most 1, not {self.top_p}.")

    @property
    def separates_reasoning(self) -> bool:
        return self.separate_reasoning or bool(self.reasoning_parser)


@dataclass(frozen=True, kw_only=True)
class EngineFlags(Flags):
    """Engines"""

    infer_backend: Literal["transformers", "vllm"] = flag(
        "transformers",
        "The engine that generates.",
        affects="rounding",
        spellings={"pt": "transformers", "huggingface": "transformers"},
    )
    max_batch_size: int = flag(
        128, "Most rows at once in a transformers engine, as memory allows.", affects="rounding", at_least=1
    )
    vllm_executable: str | None = flag(
        None, "The vllm command, which may be another environment's; also SWIFT_VLLM.", affects="nothing"
    )
    vllm_tensor_parallel_size: int = flag(
        1, "Tensor parallel GPUs per replica.", affects="rounding", aliases=("tensor_parallel_size",), at_least=1
    )
    vllm_pipeline_parallel_size: int = flag(
        1, "Pipeline parallel stages.", affects="nothing", aliases=("pipeline_parallel_size",), at_least=1
    )
    vllm_data_parallel_size: int | None = flag(
        None, "Replicas. Unset: as many as the devices hold.", affects="nothing", at_least=1
    )
    vllm_gpu_memory_utilization: float | None = flag(
        None,
        "Share of each GPU's memory. Unset: vLLM's default.",
        affects="nothing",
        aliases=("gpu_memory_utilization", "vllm_gpu_util"),
        above=0,
    )
    vllm_max_model_len: int | None = flag(
        None,
        "Context length. Unset: max_model_len, or the model's.",
        affects="answers",
        aliases=("vllm_maxlen",),
        at_least=2,
    )
    vllm_max_num_seqs: int = flag(
        256, "Most rows at once in a vLLM engine.", affects="rounding", aliases=("max_num_seqs",), at_least=1
    )
    vllm_enforce_eager: bool = flag(
        False, "Neither compile nor use CUDA graphs.", affects="rounding", aliases=("enforce_eager",)
    )
    vllm_limit_mm_per_prompt: Mapping[str, Any] | None = flag(
        None, 'Most media in a prompt, as in {"image": 2}.', affects="validation", aliases=("limit_mm_per_prompt",)
    )
    vllm_enable_prefix_caching: bool | None = flag(
        None,
        "Reuse the KV cache of shared prefixes. Unset: vLLM's default.",
        affects="rounding",
        aliases=("enable_prefix_caching",),
    )
    vllm_disable_custom_all_reduce: bool = flag(
        False, "Use only NCCL for all-reduce.", affects="rounding", aliases=("disable_custom_all_reduce",)
    )
    vllm_engine_kwargs: Mapping[str, Any] | None = flag(
        None, 'More flags for `vllm serve`, as in {"block_size": 32}.', affects="rounding"
    )
    max_restarts: int = flag(3, "Restarts of an engine that dies or stalls.", affects="nothing", at_least=0)
    output_dir: str | None = flag(
        None, "Folder for the engines' logs. Unset: a temporary one, kept after a fault.", affects="nothing"
    )
    dry_run: bool = flag(
        False, "Check the flags and the layout, and print the plan. It needs only config.json.", affects="nothing"
    )
    vllm_max_lora_rank: int | None = needless("the limit is set from the adapter")
    device_map: str | None = needless("each replica has its own GPUs, and a single one spreads the layers over all")
    sglang_tp_size: int | None = unsupported(_BACKENDS)
    sglang_context_length: int | None = unsupported(_BACKENDS)
    lmdeploy_tp: int | None = unsupported(_BACKENDS, aliases=("tp",))


@dataclass(frozen=True, kw_only=True)
class ServingFlags(LaunchFlags, EngineFlags, SamplingFlags, ReadingFlags, TrainedFlags):
    """What `infer` and `deploy` share."""

    stall_timeout: float = flag(
        180.0, "Seconds without progress before an engine is ended.", affects="nothing", above=0
    )
    ddp_timeout: float = flag(
        1800.0, "Seconds that an engine may take to start, even if it is working.", affects="nothing", above=0
    )
    use_chat_template: bool | None = flag(  # type: ignore[assignment]
        None, "False joins the messages as raw text. Unset: as in training, or else true.", affects="tokens"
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
        of_vllm = [name for name in vars(self) if name.startswith("vllm_") and name != "vllm_max_lora_rank"]
        return super().idle_flags() + self.without_effect(
            (not self.on_vllm, "without --infer_backend vllm", " ".join(of_vllm)),
            (self.on_vllm, "with vLLM, which chooses its own kernels", "attn_impl experts_impl"),
            (self.on_vllm, "with vLLM; see --vllm_max_num_seqs", "max_batch_size"),
            (self.on_vllm, "with vLLM, which quantizes in its own way", OF_4_BITS),
            (self.temperature == 0, "with --temperature 0", "top_k top_p seed"),
            (not self.adapters and not self.ckpt_dir, "without an adapter", "merge_lora"),
            (True, "in inference", "min_ranks"),
        )


@dataclass(frozen=True, kw_only=True)
class InferArguments(ServingFlags):
    """Rows and results"""

    val_dataset: tuple[str, ...] = flag((), "The rows to answer. Unset: a chat in the terminal.", affects="answers")
    val_dataset_sample: int | None = flag(
        None, "Answer only this many rows, drawn by data_seed.", affects="answers", at_least=1
    )
    load_data_args: bool = flag(
        False,
        "Answer the validation rows of the checkpoint's run.",
        affects="answers",
        aliases=("load_dataset_config",),
    )
    result_path: str | None = flag(
        None, "A JSONL file. Unset: infer_result/<time>.jsonl, in the checkpoint or result/.", affects="nothing"
    )
    metric: Literal["acc", "rouge"] | None = flag(
        None, "Score the answers against the rows' labels.", affects="nothing"
    )
    logprobs: bool = flag(False, "Record each token's log-probability.", affects="answers")
    top_logprobs: int = flag(0, "Also record this many likeliest tokens.", affects="answers", at_least=0, below=21)
    stream: bool | None = flag(
        None, "Print answers as they come, one row at a time. Unset: only in a chat.", affects="nothing"
    )
    write_batch_size: int | None = needless("each answer is written as it finishes")
    remove_unused_columns: bool | None = needless("a row's other columns are always kept")

    def idle_flags(self) -> list[str]:
        of_rows = "val_dataset_sample result_path metric logprobs top_logprobs columns encoding strict data_seed"
        return super().idle_flags() + self.without_effect(
            (not self.val_dataset and not self.load_data_args, "in a chat", of_rows),
            (not self.logprobs, "without --logprobs", "top_logprobs"),
            (self.val_dataset, "beside --val_dataset", "load_data_args"),
        )


@dataclass(frozen=True, kw_only=True)
class DeployArguments(ServingFlags):
    """The server"""

    host: str = flag("127.0.0.1", "The address to listen at; 0.0.0.0 for all.", affects="nothing")
    port: int | None = flag(None, "The port; also API_PORT. Unset: 8000.", affects="nothing", at_least=0, below=65536)
    served_model_name: str | None = flag(
        None, "The model's id in requests. Unset: the last part of its name.", affects="nothing"
    )
    api_key: str | None = flag(
        None, "The bearer key of every route but /health; API_KEY is safer.", affects="nothing", secret=True
    )
    max_logprobs: int = flag(20, "Largest top_logprobs of a request.", affects="nothing", at_least=0, below=21)
    max_queue: int = flag(1024, "Answers that may queue. More get 429.", affects="nothing", at_least=0)
    max_request_mb: float = flag(32.0, "Largest request in MiB. More gets 413.", affects="nothing", above=0)
    allow_media_urls: bool = flag(False, "Let requests make this machine fetch images by URL.", affects="nothing")
    verbose: bool = flag(True, "Print a line for each request, without its text.", affects="nothing")
    log_interval: int | None = needless("/metrics has the statistics")

    serves_clients = True

    def idle_flags(self) -> list[str]:
        return super().idle_flags() + self.without_effect(
            (True, "on a server", "columns encoding strict data_seed seed")
        )


@dataclass(frozen=True, kw_only=True)
class ExportArguments(TrainedFlags):
    """The merged folder"""

    output_dir: str | None = flag(None, "The merged folder. Unset: <adapter>-merged.", affects="nothing")
    exist_ok: bool = flag(False, "Replace the model in a folder that exists.", affects="nothing")
    max_shard_size: str = flag(
        "5GB", "Size of each file of weights, and about the memory that merging takes.", affects="nothing"
    )
    safe_serialization: bool = unsupported("weights are written only as safetensors", harmless=True)
    push_to_hub: bool = unsupported("nothing is uploaded", harmless=False)
    to_cached_dataset: bool = unsupported("training caches its prepared rows by itself", harmless=False)
    to_ollama: bool = unsupported("the only export is --merge_lora", harmless=False)
    device_map: str | None = needless("merging runs on the CPU, a shard at a time")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits:
            raise UsageError("--quant_method and --quant_bits are not supported in an export, which only merges.")
        if not self.merge_lora:
            raise UsageError("The only export is --merge_lora true.")
        if not self.shard_bytes:
            raise UsageError(f"--max_shard_size takes a size such as 5GB or 500MB, not {self.max_shard_size!r}.")

    @property
    def shard_bytes(self) -> int:
        if not (size := _SIZE.fullmatch(self.max_shard_size.upper())):
            return 0
        return int(float(size["number"]) * (1024 if size["binary"] else 1000) ** " KMG".index(size["prefix"] or " "))

    def idle_flags(self) -> list[str]:
        return super().idle_flags() + self.without_effect((True, "on merging", "attn_impl experts_impl"))
