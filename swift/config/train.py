"""The flags of `swift sft`. Each class is one section of `--help`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from swift.config.errors import UsageError
from swift.config.flags import Flags, flag
from swift.config.launch import LaunchFlags

Dtype = Literal["bfloat16", "float16", "float32"]
Part = Literal["llm", "vit", "aligner"]
Strategy = Literal["no", "steps", "epoch"]
Attention = Literal["sdpa", "eager", "flash_attention_2", "flash_attention_3", "flash_attention_4"]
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

_ALWAYS_ON = {
    "padding_free": "rows lie end to end wherever the model allows it",
    "use_logits_to_keep": "logits are computed only at trained positions",
    "use_liger_kernel": "the head and the loss are fused without Liger, and long runs on GPUs are compiled",
    "group_by_length": "each step's rows are dealt to ranks and passes by length, which leaves their order random",
}
_EVALUATES_ANYWAY = "here: as in transformers, validation data is evaluated unless --eval_strategy is no"


@dataclass(frozen=True, kw_only=True)
class ModelFlags(Flags):
    """Model"""

    model: str = flag("", "Hugging Face id or local folder. Required.")
    torch_dtype: Dtype | None = flag(
        None,
        "Precision of the forward pass. Unset: the model's own on GPUs, float32 on CPUs.",
        spellings={"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "auto": "none"},
    )
    attn_impl: Attention | None = flag(
        None,
        "Attention kernel; flash_attn means flash_attention_2. Unset: torch's own.",
        spellings={"flash_attn": "flash_attention_2"},
    )
    trust_remote_code: bool = flag(False, "Allow a model to run the Python code that it ships with.")
    tuner_type: Literal["lora", "full", "lora_llm"] = flag(
        "lora",
        "What is trained; lora_llm adapts the language model, and trains the rest in full.",
        aliases=("train_type",),
    )
    lora_rank: int = flag(8, "Rank of the adapter.", at_least=1)
    lora_alpha: float = flag(32.0, "The adapter's output is scaled by lora_alpha / lora_rank.", above=0)
    lora_dropout: float = flag(0.05, "Dropout on the adapter's input.", at_least=0, below=1)
    target_modules: tuple[str, ...] = flag(
        ("all-linear",), "Ends of the names of the modules to adapt; all-linear leaves out the output head."
    )
    adapters: tuple[str, ...] = flag((), "A LoRA adapter's folder, to start from its weights.")
    router_aux_loss_coef: float = flag(0.0, "Weight of the loss that balances a mixture's experts.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class VisionFlags(Flags):
    """Vision-language models"""

    freeze_vit: bool | None = flag(None, "Leave the vision tower untrained. Unset: true, except with lora_llm.")
    freeze_aligner: bool | None = flag(None, "Leave the projector untrained. Unset: true, except with lora_llm.")
    freeze_llm: bool = flag(False, "Leave the language model untrained.")
    vit_lr: float | None = flag(None, "Peak rate of the vision tower. Unset: learning_rate.", at_least=0)
    aligner_lr: float | None = flag(None, "Peak rate of the projector. Unset: learning_rate.", at_least=0)
    max_pixels: int | None = flag(None, "Larger images are shrunk to this area; also MAX_PIXELS.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class DataFlags(Flags):
    """Data"""

    dataset: tuple[str, ...] = flag((), "JSONL files with a `messages` column; FILE#N draws N rows. Required.")
    val_dataset: tuple[str, ...] = flag((), "Validation files.")
    split_dataset_ratio: float = flag(0.0, "Share of rows held out where there is no val_dataset.", at_least=0, below=1)
    system: str | None = flag(None, "System prompt, or a .txt file that holds it. A row's own wins.")
    max_length: int | None = flag(None, "Token limit of a row. Unset: the model's limit.", at_least=2)
    truncation_strategy: Literal["delete", "left", "right"] = flag(
        "delete", "What happens to a row over max_length: it is dropped, or cut on that side."
    )
    data_seed: int = flag(42, "Seed of sampling, the validation split and the order of rows.", at_least=0)
    dataset_shuffle: bool = flag(True, "Shuffle the rows once, before training.")
    train_dataloader_shuffle: bool = flag(True, "Shuffle the rows anew for each epoch.")
    dataset_num_proc: int | None = flag(None, "Processes that tokenize. Unset: automatic.", at_least=1)
    load_from_cache_file: bool = flag(True, "Keep the tokenized rows in SWIFT_CACHE, and reuse them.")
    dataloader_num_workers: int = flag(1, "Threads a rank that build batches ahead of their step.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class StepFlags(Flags):
    """Steps and memory"""

    num_train_epochs: float = flag(3.0, "Passes over the data.", above=0)
    max_steps: int = flag(-1, "Number of optimizer steps; overrides num_train_epochs.", at_least=-1)
    per_device_train_batch_size: int = flag(
        1, "A step takes this x gradient_accumulation_steps x ranks rows.", at_least=1
    )
    gradient_accumulation_steps: int | None = flag(None, "Unset: enough for 16 rows a step.", at_least=1)
    per_device_eval_batch_size: int | None = flag(
        None, "Most rows in one validation pass. Unset: as many as fit a micro-batch.", at_least=1
    )
    max_tokens_per_micro_batch: int | None = flag(
        None, "Most tokens in one forward pass; a longer row runs alone. Unset: automatic.", at_least=1
    )
    gradient_checkpointing: bool | None = flag(
        None, "Recompute activations to save memory. Unset: for as many layers as memory demands."
    )
    deepspeed: str | None = flag(
        None, "zero0, zero1, zero2, zero3, zero2_offload, zero3_offload, or a DeepSpeed JSON file."
    )
    fsdp: Literal["fsdp2"] | None = flag(None, "Shard with torch's FSDP2 in place of DeepSpeed.")
    torch_empty_cache_steps: int | None = flag(None, "Steps between releases of cached GPU memory.", at_least=1)
    seed: int = flag(42, "Seed of new weights and of dropout.", at_least=0, below=2**31)


@dataclass(frozen=True, kw_only=True)
class SpeedFlags(Flags):
    """Speed, which needs none of these"""

    torch_compile: bool | None = flag(
        None, "Compile each layer. Unset: on GPUs, if the run is long enough to repay it."
    )
    packing: bool = flag(False, "Group rows into packs, and count those in place of rows in a step.")
    packing_length: int | None = flag(None, "Tokens in a pack. Unset: max_length.", at_least=1)
    padding_free: bool | None = flag(None, "Lay rows end to end. Unset: wherever the model allows it.")
    use_logits_to_keep: bool | None = flag(None, "Compute logits only at trained positions. Unset: as true.")
    use_liger_kernel: bool = flag(False, "Not needed: the head and the loss are fused already.")
    group_by_length: bool = flag(False, "Not needed: rows are dealt by length already.")


@dataclass(frozen=True, kw_only=True)
class OptimizerFlags(Flags):
    """Optimizer and schedule"""

    learning_rate: float | None = flag(None, "Peak rate. Unset: 1e-4 for LoRA, 1e-5 for full.", at_least=0)
    lr_scheduler_type: Scheduler = flag("cosine", "Shape of the schedule.")
    lr_scheduler_kwargs: Mapping[str, Any] | None = flag(None, 'Its options as JSON, such as {"min_lr": 1e-6}.')
    warmup_ratio: float = flag(0.0, "Share of the steps spent warming up.", at_least=0, below=1)
    warmup_steps: int = flag(0, "Warm-up in steps; overrides warmup_ratio.", at_least=0)
    optim: Literal["adamw_torch_fused", "adamw_torch", "adamw_8bit", "paged_adamw_8bit", "sgd"] = flag(
        "adamw_torch_fused",
        "Optimizer; the 8-bit ones need bitsandbytes.",
        spellings={"adamw": "adamw_torch", "adamw_bnb_8bit": "adamw_8bit"},
    )
    weight_decay: float = flag(0.1, "Not applied to biases and norms.", at_least=0)
    adam_beta1: float = flag(0.9, "Decay of Adam's mean.", at_least=0, below=1)
    adam_beta2: float = flag(0.95, "Decay of Adam's variance.", at_least=0, below=1)
    adam_epsilon: float = flag(1e-8, "Added to Adam's denominator.", above=0)
    max_grad_norm: float = flag(1.0, "Gradients are clipped to this norm; 0 turns clipping off.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class OutputFlags(Flags):
    """Logs, validation and checkpoints"""

    output_dir: str | None = flag(None, "Parent of the run folder. Unset: output/<model name>.")
    add_version: bool = flag(True, "Write into a new vN-date-time folder under output_dir.")
    logging_steps: float = flag(5.0, "Steps between log lines; below 1, a share of the run.", above=0)
    report_to: tuple[Literal["tensorboard", "none"], ...] = flag(("tensorboard",), "Where else metrics go.")
    eval_strategy: Strategy | None = flag(
        None, "When to validate. Unset: as save_strategy.", aliases=("evaluation_strategy",)
    )
    do_eval: bool | None = flag(None, "As in transformers, eval_strategy decides, and this does not.")
    max_new_tokens: int | None = flag(
        None, "Not needed: validation computes a loss, and generates nothing.", at_least=1
    )
    eval_steps: float | None = flag(None, "Steps between validations. Unset: save_steps.", above=0)
    save_strategy: Strategy = flag("steps", "When to save. The last step is saved too, unless this is `no`.")
    save_steps: float = flag(500.0, "Steps between checkpoints; below 1, a share of the run.", above=0)
    save_minutes: float | None = flag(None, "Also save when this long has passed since the last save.", above=0)
    save_total_limit: int | None = flag(None, "Checkpoints to keep; the best and the newest are spared. 0 keeps all.")
    save_only_model: bool = flag(False, "Leave out the optimizer's state, which a resume needs.")
    resume_from_checkpoint: str | None = flag(
        None, "A checkpoint, a run folder, or `latest` for the newest checkpoint under output_dir."
    )
    max_restarts: int = flag(
        3, "Times to go on from the last checkpoint after a dead rank, a lost node or a stall.", at_least=0
    )
    resume_only_model: bool = flag(False, "Take its weights and step, but not its optimizer's state.")
    ignore_data_skip: bool = flag(
        False, "Start at the first rows again; with resume_only_model, at the first step too."
    )


@dataclass(frozen=True, kw_only=True)
class TrainArguments(
    LaunchFlags, OutputFlags, OptimizerFlags, SpeedFlags, StepFlags, DataFlags, VisionFlags, ModelFlags
):
    """Everything that `swift sft` can be told. Building one reads no file and starts nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise UsageError("--model is required: a Hugging Face id or a local folder.")
        if not self.dataset:
            raise UsageError("--dataset is required: one or more data files.")
        if self.max_steps == 0:
            raise UsageError("--max_steps 0 would train nothing. Give a positive number, or -1 to count epochs.")
        if not self.target_modules:
            raise UsageError("--target_modules needs at least one name, or all-linear.")
        if self.fsdp and self.deepspeed:
            raise UsageError("--fsdp and --deepspeed are two engines for the same job. Keep one.")
        if len(self.adapters) > 1:
            raise UsageError("--adapters takes one folder for training.")
        if self.adapters and self.resume_from_checkpoint not in (None, "", "latest"):
            raise UsageError("--adapters and --resume_from_checkpoint both give the starting weights. Keep one.")
        if (self.vit_lr or self.aligner_lr) and not self.peak_learning_rate:
            raise UsageError("--vit_lr and --aligner_lr need a --learning_rate above 0. Use --freeze_llm true.")
        for name in ("logging_steps", "eval_steps", "save_steps"):
            interval = getattr(self, name)
            if interval is not None and interval > 1 and not interval.is_integer():
                raise UsageError(f"--{name} takes a whole number, or a share of the run below 1, not {interval}.")

    @property
    def train_type(self) -> str:
        return self.tuner_type

    @property
    def peak_learning_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        return 1e-5 if self.tuner_type == "full" else 1e-4

    @property
    def frozen_parts(self) -> frozenset[Part]:
        given: dict[Part, bool | None] = {
            "llm": self.freeze_llm,
            "vit": self.freeze_vit,
            "aligner": self.freeze_aligner,
        }
        unset = self.tuner_type != "lora_llm"
        return frozenset(part for part, frozen in given.items() if (unset if frozen is None else frozen))

    def idle_flags(self) -> list[str]:
        """One line for each flag that was given and has no effect beside the others."""
        validates = bool(self.val_dataset or self.split_dataset_ratio)
        saves = self.save_strategy != "no" or self.save_minutes
        cases = [
            (self.tuner_type == "full", "in full training", "lora_rank lora_alpha lora_dropout target_modules"),
            (not validates, "without validation data", "eval_steps eval_strategy per_device_eval_batch_size"),
            (validates and self.eval_strategy in ("no", "epoch"), "with this --eval_strategy", "eval_steps"),
            (self.eval_strategy == "no", "with --eval_strategy no", "val_dataset"),
            (validates and self.eval_strategy != "no" and not self.do_eval, _EVALUATES_ANYWAY, "do_eval"),
            (bool(self.do_eval) and not validates, "without validation data", "do_eval"),
            (bool(self.do_eval) and self.eval_strategy == "no", "with --eval_strategy no", "do_eval"),
            (True, "in training: validation computes a loss, and generates nothing", "max_new_tokens"),
            (not self.resume_from_checkpoint, "without a checkpoint to resume", "resume_only_model ignore_data_skip"),
            ("vit" in self.frozen_parts, "while the tower is frozen (--freeze_vit)", "vit_lr"),
            ("aligner" in self.frozen_parts, "while the projector is frozen (--freeze_aligner)", "aligner_lr"),
            (not self.packing, "without --packing", "packing_length"),
            (self.max_steps > 0, "beside --max_steps", "num_train_epochs"),
            (self.warmup_steps > 0, "beside --warmup_steps", "warmup_ratio"),
            (self.lr_scheduler_type == "constant", "with a constant schedule", "warmup_ratio warmup_steps"),
            (self.optim == "sgd", "with --optim sgd", "adam_beta1 adam_beta2 adam_epsilon"),
            (self.save_strategy != "steps" and not validates, "with this --save_strategy", "save_steps"),
            (not saves, "with --save_strategy no", "save_total_limit save_only_model"),
            (not self.max_restarts, "with --max_restarts 0", "min_ranks"),
            (self.train_dataloader_shuffle, "on the order without --train_dataloader_shuffle false", "dataset_shuffle"),
        ]
        in_effect = [
            f"--{name} is already in effect: {how}." for name, how in _ALWAYS_ON.items() if getattr(self, name)
        ]
        return in_effect + [
            f"--{name} has no effect {reason}."
            for applies, reason, names in cases
            if applies
            for name in self.changed(*names.split())
        ]
