"""Refuses flags that cannot work with this model, engine or task, and names those that have no effect."""

import logging
from typing import Any

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.data.store.prepare import PreparedData
from swift.llm.model.config import has_experts, is_multimodal, quantized_by
from swift.llm.model.loading.preprocessor import Preprocessor
from swift.llm.tasks.base import CrossEntropy, Task
from swift.optimizers import OptimizerCallback, optimizers_map
from swift.system.plugin_lines import defined_at
from swift.system.plugins import registered_as

logger = logging.getLogger(__name__)


def check_task(args: TrainArguments, task: Task[Any]) -> None:
    metrics = ("loss", *task.metrics, *task.step_metrics)
    if args.metric_for_best_model not in metrics and not args.predict_with_generate:
        more = " A score of answers needs --predict_with_generate true." * args.works("predict_with_generate")
        raise UsageError(f"--metric_for_best_model takes one of {', '.join(metrics)}, which {task.name} reports.{more}")
    if args.enable_dft_loss and task.outputs is not CrossEntropy:
        raise UsageError(f"--enable_dft_loss changes the cross-entropy, and the loss of {task.name} is another.")


def check_optimizer(name: str) -> None:
    kind = registered_as(optimizers_map, name, "--optimizer")
    if not (isinstance(kind, type) and issubclass(kind, OptimizerCallback)):
        raise UsageError(f"--optimizer {name} must be a subclass of swift.optimizers.OptimizerCallback.")
    for method in ("create_scheduler", "create_optimizer_and_scheduler"):
        if hasattr(kind, method):
            place = defined_at(getattr(kind, method))
            raise UsageError(f"{method} ({place}) would never be called: --lr_scheduler_type sets the schedule.")


def check_engine(args: TrainArguments, config: Any, shards_weights: bool) -> None:
    if args.bits and has_experts(config):
        logger.warning("bitsandbytes quantizes only linear layers, so fused experts keep their full size.")
    is_quantized = args.bits or quantized_by(config)
    if is_quantized and (args.tuner_type == "full" or args.init_changes_the_base):
        raise UsageError("Quantized weights cannot change, as --tuner_type full, PiSSA and OLoRA need. Use plain LoRA.")
    if is_quantized and shards_weights:
        raise UsageError("Quantized weights cannot be sharded by ZeRO-3 or FSDP2. Use --deepspeed zero2, or neither.")


def check_flags(args: TrainArguments, preprocessor: Preprocessor, data: PreparedData, on_gpu: bool) -> None:
    """Checks the flags whose effect depends on the model, the data or the device."""
    if args.use_dora and args.bits == 8 and not on_gpu:  # There PEFT loses the weights' scales after one pass.
        raise UsageError("--use_dora on 8-bit weights needs a GPU. Use --quant_bits 4.")
    vision, limits = preprocessor.vision, preprocessor.limits
    idle = dict.fromkeys(() if on_gpu else args.changed("torch_empty_cache_steps"), "on CPUs")
    idle |= dict.fromkeys(() if has_experts(preprocessor.config) else args.changed("experts_impl"), "without experts")
    if quantized_by(preprocessor.config):
        idle |= dict.fromkeys(args.changed("quant_method", "quant_bits"), "on a model that is quantized already")
    if not is_multimodal(preprocessor.config):
        names = args.changed("freeze_llm", "freeze_vit", "freeze_aligner", "vit_lr", "aligner_lr", "max_pixels")
        names += args.changed("vit_gradient_checkpointing", "model_kwargs")
        idle |= dict.fromkeys(names, "for a model without a vision tower")
    elif not data.train.kinds:
        if args.freeze_llm:
            raise UsageError("--freeze_llm leaves nothing to train, since no row has an image or a video.")
        idle |= dict.fromkeys(args.changed("vit_lr", "aligner_lr", "max_pixels"), "without images")
    elif vision and not vision.counts_tokens_by_area and (limits.image_tokens or limits.frame_tokens):
        logger.warning("IMAGE_MAX_TOKEN_NUM and VIDEO_MAX_TOKEN_NUM have no effect: this processor cuts fixed tiles.")
    for name, reason in idle.items():
        logger.warning("--%s has no effect %s.", name, reason)
