"""Training flags of ms-swift and transformers that have no work to do here, or that ask for what is not here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swift.config.flags import Flags, needless, unsupported

_LOADER = "batches are built ahead by threads, and pinned where there is a GPU"


@dataclass(frozen=True, kw_only=True)
class NeedlessFlags(Flags):
    """Accepted, and not needed"""

    gradient_checkpointing_kwargs: Mapping[str, Any] | None = needless("gradient checkpointing is always non-reentrant")
    ddp_backend: str | None = needless("ranks use NCCL on GPUs and gloo on CPUs")
    ddp_find_unused_parameters: bool | None = needless("unused parameters are always allowed for")
    device_map: str | None = needless("each rank has one GPU, and a single process spreads the layers over all")
    label_names: tuple[str, ...] | None = needless("each task knows its own labels")
    remove_unused_columns: bool | None = needless("other columns never reach the model")
    dataloader_pin_memory: bool | None = needless(_LOADER)
    dataloader_persistent_workers: bool | None = needless(_LOADER)
    dataloader_prefetch_factor: int | None = needless(_LOADER)
    lora_dtype: str | None = needless("an adapter is always updated and saved in float32")
    save_safetensors: bool | None = needless("weights are always saved as safetensors")
    save_on_each_node: bool | None = needless("all nodes share the output folder")
    load_best_model_at_end: bool | None = needless("the best checkpoint is kept, and named at the end")
    overwrite_output_dir: bool | None = needless("what an earlier run wrote is moved to replaced/")
    logging_dir: str | None = needless("TensorBoard's files go to runs/ in the run folder")
    logging_first_step: bool | None = needless("step 1 is always logged")
    disable_tqdm: bool | None = needless("a progress bar is drawn only on a terminal")
    tf32: bool | None = needless("16-bit runs do not use it, and float32 is kept exact")
    load_args: bool | None = needless("a checkpoint's own settings are always kept")
    do_train: bool | None = needless("this command always trains")


@dataclass(frozen=True, kw_only=True)
class UnsupportedFlags(Flags):
    """Refused"""

    deepspeed_autotp_size: int | None = unsupported("there is no tensor parallelism in training; use zero3")
    use_galore: bool = unsupported("GaLore is absent; --optim adamw_8bit also saves memory", harmless=False)
    lorap_lr_ratio: float | None = unsupported("both halves of an adapter learn at one rate")
    lora_bias: str = unsupported("biases stay frozen; --modules_to_save trains whole modules", harmless="none")
    tuner_backend: str = unsupported("adapters are PEFT's", harmless="peft")
    eval_use_evalscope: bool = unsupported("there is no EvalScope", harmless=False)
    eval_dataset: tuple[str, ...] = unsupported(
        "that names EvalScope's benchmarks; use --val_dataset for files", harmless=(), aliases=("eval_datasets",)
    )
    eval_dataset_args: str | None = unsupported("there is no EvalScope", aliases=("eval_datasets_args",))
    acc_strategy: str = unsupported("accuracy is counted by token", harmless="token")
    eval_limit: int | None = unsupported("there is no EvalScope; draw validation rows with NAME#N")
