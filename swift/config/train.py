"""The flags of `swift sft`. Each class is one section of `--help`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from swift.config.carried_over import NeedlessFlags, UnsupportedFlags
from swift.config.data import StreamFlags
from swift.config.errors import UsageError
from swift.config.export.hub import PushFlags
from swift.config.flags import (
    Flags,
    answers_flag,
    batch_flag,
    length_flag,
    neutral_flag,
    order_flag,
    rounding_flag,
    tokens_flag,
    unsupported,
    weights_flag,
)
from swift.config.launch import LaunchFlags
from swift.config.model import ModelFlags
from swift.config.pooling.train import PoolingFlags
from swift.config.tuning import TuningFlags

Tracker = Literal["tensorboard", "wandb", "swanlab", "none"]
Strategy = Literal["no", "steps", "epoch"]
Optimizer = Literal["adamw_torch_fused", "adamw_torch", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "sgd"]
Scheduler = Literal[
    "cosine",
    "linear",
    "constant",
    "constant_with_warmup",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]

_METRIC_SPELLINGS = dict.fromkeys(("acc", "eval_acc"), "token_acc")
_OPTIM_SPELLINGS = {"adamw": "adamw_torch", "adamw_hf": "adamw_torch", "adamw_bnb_8bit": "adamw_8bit"}
_ZERO_SPELLINGS = {"None": "", "default-zero2": "zero2", "default-zero3": "zero3"}
_ZERO_SPELLINGS |= {f"zero{stage}-offload": f"zero{stage}_offload" for stage in (2, 3)}
_ALWAYS_ON = {
    "padding_free": "batches are padding-free wherever the model allows it",
    "use_logits_to_keep": "logits are computed only at trained positions",
    "use_liger_kernel": "the head and the loss are fused without Liger, and long runs on GPUs are compiled",
    "group_by_length": "each step's rows are balanced over ranks by FLOPs, which leaves their order random",
}
_ALWAYS_LOGGED = ("acc", "infonce", "paired", "reranker")  # These are ms-swift's names for each task's own metrics.
_EVALUATES_ANYWAY = "here: as in transformers, validation data is evaluated unless --eval_strategy is no"


@dataclass(frozen=True, kw_only=True)
class StepFlags(Flags):
    """Steps and memory"""

    num_train_epochs: float = length_flag(3.0, "Passes over the data.", above=0)
    max_steps: int = length_flag(-1, "Number of optimizer steps; overrides num_train_epochs.", at_least=-1)
    max_epochs: int | None = length_flag(None, "Stop after this many passes, even short of max_steps.", at_least=1)
    per_device_train_batch_size: int = batch_flag(
        1, "A step takes this x gradient_accumulation_steps x ranks rows.", aliases=("batch_size",), at_least=1
    )
    gradient_accumulation_steps: int | None = batch_flag(None, "Unset: enough for 16 rows per step.", at_least=1)
    per_device_eval_batch_size: int | None = neutral_flag(
        None, "Most rows in a validation micro-batch. Unset: as many as fit.", at_least=1
    )
    max_tokens_per_micro_batch: int | None = rounding_flag(
        None, "Most tokens in one micro-batch; a longer row runs alone. Unset: automatic.", at_least=1
    )
    gradient_checkpointing: bool | None = neutral_flag(
        None, "Recompute activations in the backward pass, to save memory. Unset: for as many layers as memory demands."
    )
    vit_gradient_checkpointing: bool | None = neutral_flag(None, "The same for the ViT. Unset: if any layer has it.")
    sequence_parallel_size: int = rounding_flag(
        1, "Ranks that split each row's tokens, for rows too long for one device. A step keeps its rows.", at_least=1
    )
    bf16: bool = neutral_flag(False, "The same as --torch_dtype bfloat16, where that is unset.")
    fp16: bool = neutral_flag(False, "The same as --torch_dtype float16, where that is unset.")
    deepspeed: str | None = neutral_flag(
        None,
        "zero0, zero1, zero2, zero3, zero2_offload, zero3_offload, or a DeepSpeed JSON file.",
        spellings=_ZERO_SPELLINGS,
    )
    fsdp: str | None = neutral_flag(None, "fsdp2, or a JSON file like ms-swift's: shard with FSDP2, not DeepSpeed.")
    torch_empty_cache_steps: int | None = neutral_flag(None, "Steps between releases of cached GPU memory.", at_least=1)
    dry_run: bool = neutral_flag(False, "Check flags, data and placement, print the plan, and load no weights.")
    seed: int = weights_flag(42, "Seed of new weights and of dropout.", at_least=0, below=2**31)


@dataclass(frozen=True, kw_only=True)
class SpeedFlags(Flags):
    """Speed, which needs none of these"""

    torch_compile: bool | None = rounding_flag(None, "Compile each layer. Unset: on GPUs, if the run repays the time.")
    packing: bool = order_flag(False, "Group rows into packs, and count those in place of rows in a step.")
    packing_length: int | None = order_flag(None, "Tokens in a pack. Unset: max_length.", at_least=1)
    padding_free: bool | None = rounding_flag(None, "Join rows without padding. Unset: wherever the model allows it.")
    share_prefixes: bool | None = rounding_flag(
        None, "Compute the tokens that rows open with alike only once. Unset: wherever the model allows it."
    )
    use_logits_to_keep: bool | None = neutral_flag(None, "Compute logits only at trained positions. Unset: as true.")
    use_liger_kernel: bool = neutral_flag(False, "Not needed: the head and the loss are fused already.")
    group_by_length: bool = neutral_flag(False, "Not needed: rows are balanced by FLOPs already.")


@dataclass(frozen=True, kw_only=True)
class OptimizerFlags(Flags):
    """Optimizer and schedule"""

    learning_rate: float | None = weights_flag(None, "Peak rate. Unset: 1e-4 for LoRA, 1e-5 for full.", at_least=0)
    lr_scheduler_type: Scheduler = weights_flag("cosine", "Shape of the schedule.")
    lr_scheduler_kwargs: Mapping[str, Any] | None = weights_flag(None, 'Its options as JSON, such as {"min_lr": 1e-6}.')
    warmup_ratio: float = weights_flag(0.0, "Share of the steps spent warming up.", at_least=0, below=1)
    warmup_steps: int = weights_flag(0, "Warm-up in steps; overrides warmup_ratio.", at_least=0)
    optim: Optimizer = weights_flag("adamw_torch_fused", "8-bit ones need bitsandbytes.", spellings=_OPTIM_SPELLINGS)
    optimizer: str | None = weights_flag(None, "An optimizer that --external_plugins registers, in place of optim.")
    optim_args: str | None = weights_flag(None, "Text for that optimizer to read, as args.optim_args.")
    weight_decay: float = weights_flag(0.1, "Not applied to biases and norms.", at_least=0)
    adam_beta1: float = weights_flag(0.9, "Decay of Adam's mean.", at_least=0, below=1)
    adam_beta2: float = weights_flag(0.95, "Decay of Adam's variance.", at_least=0, below=1)
    adam_epsilon: float = weights_flag(1e-8, "Added to Adam's denominator.", above=0)
    max_grad_norm: float = weights_flag(1.0, "Gradients are clipped to this norm; 0 turns clipping off.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class OutputFlags(Flags):
    """Logs, validation and checkpoints"""

    output_dir: str | None = neutral_flag(None, "Parent of the run folder. Unset: output/<model name>.")
    add_version: bool = neutral_flag(True, "Write into a new vN-date-time folder under output_dir.")
    logging_steps: float = neutral_flag(5.0, "Steps between log lines; below 1, a share of the run.", above=0)
    report_to: tuple[Tracker, ...] = neutral_flag(("tensorboard",), "Where else metrics go.")
    run_name: str | None = neutral_flag(None, "For wandb or SwanLab. Unset: its folder.", aliases=("swanlab_exp_name",))
    swanlab_project: str = neutral_flag("swift", "SwanLab's project. wandb's is WANDB_PROJECT.")
    swanlab_workspace: str | None = neutral_flag(None, "SwanLab's workspace.")
    swanlab_mode: Literal["cloud", "local", "offline"] | None = neutral_flag(None, "Where SwanLab keeps the run.")
    swanlab_token: str | None = neutral_flag(None, "Its key, never recorded; SWANLAB_API_KEY is safer.", secret=True)
    eval_strategy: Strategy | None = neutral_flag(
        None, "When to validate. Unset: as save_strategy.", aliases=("evaluation_strategy",)
    )
    do_eval: bool | None = neutral_flag(None, "As in transformers, eval_strategy decides, and this does not.")
    eval_steps: float | None = neutral_flag(None, "Steps between validations. Unset: save_steps.", above=0)
    metric_for_best_model: str = neutral_flag(
        "loss",
        "The validation metric that picks the best checkpoint. With predict_with_generate, a score such as rouge-l.",
        spellings=_METRIC_SPELLINGS,
    )
    greater_is_better: bool | None = neutral_flag(None, "Its direction. Unset: false for a loss, and true otherwise.")
    early_stop_interval: int | None = length_flag(None, "Stop after this many saves since the best.", at_least=0)
    callbacks: tuple[str, ...] = length_flag((), "Callbacks that --external_plugins registers. They run on every rank.")
    create_checkpoint_symlink: bool = neutral_flag(False, "Keep the links best and last in the run folder.")
    save_strategy: Strategy = neutral_flag("steps", "When to save. The last step is saved too, unless this is `no`.")
    save_steps: float = neutral_flag(500.0, "Steps between checkpoints; below 1, a share of the run.", above=0)
    save_minutes: float | None = neutral_flag(None, "Also save when this long has passed since the last save.", above=0)
    save_total_limit: int | None = neutral_flag(None, "Checkpoints to keep, sparing the best and newest; 0 for all.")
    save_only_model: bool = neutral_flag(False, "Leave out the optimizer's state, which a resume needs.")
    resume_from_checkpoint: str | None = neutral_flag(
        None, "A checkpoint, a run folder, or `latest` for this job's newest checkpoint under output_dir."
    )
    max_restarts: int = neutral_flag(
        3, "Times to go on from the last snapshot or checkpoint after a dead rank, a lost node or a stall.", at_least=0
    )
    snapshot_steps: int | None = neutral_flag(
        None, "Steps between snapshots in host memory, for restarts; 0 for none. Unset: for 3% of the time.", at_least=0
    )
    warm_restart: bool = neutral_flag(True, "Keep processes ready for a restart, with their libraries imported.")
    resume_only_model: bool = neutral_flag(False, "Take its weights and step, but not its optimizer's state.")
    ignore_data_skip: bool = neutral_flag(False, "Restart the data; with resume_only_model, the step count too.")


@dataclass(frozen=True, kw_only=True)
class PredictionFlags(Flags):
    """Validation by generating"""

    predict_with_generate: bool = neutral_flag(False, "Also answer the validation rows, and score the answers.")
    eval_metric: tuple[str, ...] = neutral_flag(
        "acc", "Metrics or rewards to log beside ROUGE, BLEU and exact match.", aliases=("metric",)
    )
    max_new_tokens: int | None = answers_flag(
        None, "Token limit of an answer. Unset: twice the longest validation answer, and at least 64.", at_least=1
    )
    temperature: float = answers_flag(0.0, "0 is greedy.", at_least=0)
    top_k: int | None = answers_flag(None, "0 keeps all tokens. Unset: as in generation_config.json.", at_least=-1)
    top_p: float | None = answers_flag(None, "Nucleus sampling. Unset: as in generation_config.json.", above=0)
    repetition_penalty: float | None = answers_flag(None, "1 is off. Unset: as in generation_config.json.", above=0)
    stop_words: tuple[str, ...] = answers_flag((), "More strings that end an answer, and stay in it.")
    enable_thinking: bool | None = answers_flag(None, "For the chat template. Unset: as in most training rows.")
    separate_reasoning: bool = answers_flag(False, "Move <think> text out of the answer before it is scored.")
    num_beams: int = unsupported("there is no beam search", harmless=1, aliases=("generation_num_beams",))

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.top_p or 0) > 1:
            raise UsageError(f"--top_p takes a value of at most 1, not {self.top_p}.")
        if len(self.eval_metric) == 1:  # Programs that were written for one name read it back as text.
            object.__setattr__(self, "eval_metric", self.eval_metric[0])
        if self.answer_metrics and not self.predict_with_generate:
            advice = "Add --predict_with_generate true" if self.works("predict_with_generate") else "Use `swift infer`"
            raise UsageError(f"--eval_metric {self.answer_metrics[0]} scores generated answers. {advice}.")

    @property
    def answer_metrics(self) -> list[str]:
        names: Any = self.eval_metric
        return [name for name in ([names] if isinstance(names, str) else names) if name not in _ALWAYS_LOGGED]

    def idle_sampling_flags(self) -> list[str]:
        sampling = "max_new_tokens temperature top_k top_p repetition_penalty stop_words enable_thinking"
        return self.without_effect(
            (not self.predict_with_generate, "without --predict_with_generate", f"{sampling} separate_reasoning"),
            (self.predict_with_generate and not self.temperature, "with --temperature 0", "top_k top_p"),
        )


@dataclass(frozen=True, kw_only=True)
class TrainArguments(
    UnsupportedFlags,
    NeedlessFlags,
    PushFlags,
    LaunchFlags,
    PoolingFlags,
    PredictionFlags,
    OutputFlags,
    OptimizerFlags,
    SpeedFlags,
    StepFlags,
    StreamFlags,
    TuningFlags,
    ModelFlags,
):
    """Everything that `swift sft` can be told. Building one reads no file and starts nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise UsageError("--model is required: a hub id or a local folder.")
        if not self.train_specs:
            raise UsageError("--dataset is required: one or more data files.")
        if self.max_steps == 0:
            raise UsageError("--max_steps 0 would train nothing. Give a positive number, or -1 to count epochs.")
        self.check_mixing(self.streams)
        object.__setattr__(self, "metric_for_best_model", self.metric_for_best_model.lower().removeprefix("eval_"))
        validates = (self.validation_specs or self.split_dataset_ratio) and self.eval_strategy != "no"
        if self.predict_with_generate and not validates:
            raise UsageError(
                "--predict_with_generate answers the validation rows, and this run validates on none. "
                "Give --val_dataset or --split_dataset_ratio, and no --eval_strategy no."
            )
        if self.push_to_hub and self.save_strategy == "no" and not self.save_minutes:
            raise UsageError("--push_to_hub uploads a checkpoint, and --save_strategy no saves none.")
        if self.bf16 and self.fp16:
            raise UsageError("--bf16 and --fp16 are two precisions. Keep one.")
        if (self.bf16 or self.fp16) and not self.torch_dtype:
            object.__setattr__(self, "torch_dtype", "bfloat16" if self.bf16 else "float16")
        if self.fsdp and self.deepspeed:
            raise UsageError("--fsdp and --deepspeed are two engines for the same job. Keep one.")
        if self.sequence_parallel_size > 1 and (self.padding_free is False or self.attn_impl == "eager"):
            flag = "--attn_impl eager" if self.attn_impl == "eager" else "--padding_free false"
            raise UsageError(f"--sequence_parallel_size splits padding-free batches, and {flag} pads them. Keep one.")
        if self.adapters and self.resume_from_checkpoint not in (None, "", "latest"):
            raise UsageError("--adapters and --resume_from_checkpoint both give the starting weights. Keep one.")
        if (self.vit_lr or self.aligner_lr) and not self.peak_learning_rate:
            raise UsageError("--vit_lr and --aligner_lr need a --learning_rate above 0. Use --freeze_llm true.")
        for name in ("logging_steps", "eval_steps", "save_steps"):
            interval = getattr(self, name)
            if interval is not None and interval > 1 and not interval.is_integer():
                raise UsageError(f"--{name} takes a whole number, or a share of the run below 1, not {interval}.")

    @property
    def streams(self) -> bool:
        return self.streaming and self.max_steps > 0

    @property
    def pools(self) -> bool:
        """As in ms-swift, --num_labels alone asks for a classifier."""
        return self.task_type != "causal_lm" or (bool(self.num_labels) and "task_type" not in self.given)

    @property
    def peak_learning_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        return 1e-5 if self.tuner_type == "full" else 1e-4

    def idle_flags(self) -> list[str]:
        validates = bool(self.validation_specs or self.split_dataset_ratio)
        saves = self.save_strategy != "no" or self.save_minutes
        best_flags = "metric_for_best_model greater_is_better early_stop_interval"
        in_effect = [
            f"--{name} is already in effect: {how}." for name, how in _ALWAYS_ON.items() if getattr(self, name)
        ]
        if self.optim == "paged_adamw_32bit":
            in_effect.append("--optim paged_adamw_32bit runs as adamw_torch: the same steps, and nothing is paged.")
        if self.sequence_parallel_size > 1 and (self.attn_impl or "").startswith("flash"):
            in_effect.append(f"--attn_impl {self.attn_impl} runs as torch's own kernel with --sequence_parallel_size.")
        swanlab_flags = "swanlab_project swanlab_workspace swanlab_mode swanlab_token"
        saving_flags = f"save_total_limit save_only_model create_checkpoint_symlink {best_flags}"
        idle = self.without_effect(
            (not validates, "without validation data", "eval_steps eval_strategy per_device_eval_batch_size"),
            (not validates, "without validation data", best_flags),
            (validates and self.eval_strategy in ("no", "epoch"), "with this --eval_strategy", "eval_steps"),
            (self.eval_strategy == "no", "with --eval_strategy no", f"val_dataset {best_flags}"),
            (validates and self.eval_strategy != "no" and not self.do_eval, _EVALUATES_ANYWAY, "do_eval"),
            (self.do_eval and not validates, "without validation data", "do_eval"),
            (self.do_eval and self.eval_strategy == "no", "with --eval_strategy no", "do_eval"),
            (not self.resume_from_checkpoint, "without a checkpoint to resume", "resume_only_model ignore_data_skip"),
            (not self.packing, "without --packing", "packing_length"),
            (self.max_steps > 0, "beside --max_steps", "num_train_epochs"),
            (self.max_steps < 0, "without --max_steps: all rows are read", "streaming"),
            (not self.streams, "without --streaming and --max_steps", "shuffle_buffer_size"),
            (self.warmup_steps > 0, "beside --warmup_steps", "warmup_ratio"),
            (self.lr_scheduler_type == "constant", "with a constant schedule", "warmup_ratio warmup_steps"),
            (self.pools, f"with --task_type {self.task_type}", "loss_scale agent_template model_name model_author"),
            (not self.optimizer, "without --optimizer", "optim_args"),
            (self.optim == "sgd", "with --optim sgd", "adam_beta1 adam_beta2 adam_epsilon"),
            (self.torch_dtype != "bfloat16", "beside --torch_dtype", "bf16"),
            (self.torch_dtype != "float16", "beside --torch_dtype", "fp16"),
            (self.save_strategy != "steps" and not validates, "with this --save_strategy", "save_steps"),
            (not saves, "with --save_strategy no", saving_flags),
            (not self.max_restarts, "with --max_restarts 0", "min_ranks snapshot_steps warm_restart"),
            (self.train_dataloader_shuffle, "on the order without --train_dataloader_shuffle false", "dataset_shuffle"),
            (not self.use_chat_template, "on raw text", "chat_template"),
            (not {"wandb", "swanlab"} & {*self.report_to}, "without --report_to wandb or swanlab", "run_name"),
            ("swanlab" not in self.report_to, "without --report_to swanlab", swanlab_flags),
        )
        idle += self.idle_pooling_flags(self.task_type, self.loss_type)
        return in_effect + super().idle_flags() + self.idle_sampling_flags() + idle


@dataclass(frozen=True, kw_only=True)
class PretrainArguments(TrainArguments):
    """`swift pt`: the same flags, with defaults for raw text."""

    use_chat_template: bool = tokens_flag(False, "True renders the messages with the chat template.")
    loss_scale: str = tokens_flag("all", "What is trained: default, last_round or all. Add +ignore_empty_think.")


@dataclass(frozen=True, kw_only=True)
class PreviewArguments(TrainArguments):
    """Preview. Any command line of `swift sft` will do, or one of `swift rlhf` that has --rlhf_type"""

    json: bool = neutral_flag(False, "Print every usable row as a line of JSON: source, text and trained.")
    rows: int = neutral_flag(3, "Rows to show.", at_least=0)
