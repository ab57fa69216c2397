"""The memory that a rank will need, worked out from a model without weights."""

import math
from dataclasses import dataclass, replace

import torch

from swift.llm.model.adapters.tuning import prepare_for, tune
from swift.llm.model.config import quantized_by
from swift.llm.model.loading.load import empty_model
from swift.llm.model.parameters import count_parameters
from swift.llm.model.structure import base_of, language_layers
from swift.llm.train.job import Job


@dataclass(frozen=True)
class Estimate:
    parameters: str
    weights: float
    training_state: float
    activations: float
    """The activations of the longest row, with gradient checkpointing on every layer unless the flags forbid it."""
    reference: float = 0.0
    """The weights of a reference model that stays in memory."""

    @property
    def total(self) -> float:
        return self.weights + self.training_state + self.activations + self.reference


def estimate(job: Job) -> Estimate:
    """This also finds the mistakes in the flags that name modules."""
    model = empty_model(job.source)
    folder = None if job.tuning.tuner_type == "full" else job.start.weights
    if adapter := prepare_for(model, job.source, folder) if folder else None:
        adapter.config.init_lora_weights = True
    with torch.device("meta"):  # The other ways to begin an adapter read the weights.
        model = tune(model, replace(job.tuning, init_weights="true"), adapter, bool(job.engine.fsdp)).model
    counts, config = count_parameters(model), job.source.config()
    width = getattr(torch, str(job.loading.torch_dtype)).itemsize
    layers = language_layers(base_of(model))
    linear = [part for layer in layers for part in layer.modules() if isinstance(part, torch.nn.Linear)]
    frozen = [part for part in linear if not part.weight.requires_grad]
    bits = (8 if config.quantization_config.get("load_in_8bit") else 4) if quantized_by(config) else job.loading.bits
    saved = sum(part.weight.numel() for part in frozen) * (width - bits / 8) if bits else 0

    stage = 3 if job.engine.fsdp else job.engine.zero_stage
    zero = (job.engine.deepspeed_config or {}).get("zero_optimization", {})

    def share(from_stage: int, offload: str = "") -> float:
        is_offloaded = job.placement.on_gpu and zero.get(offload, {}).get("device") == "cpu"
        return 0.0 if is_offloaded else 1 / job.placement.ranks if stage >= from_stage else 1.0

    masters = 4 if width < 4 or zero else 0
    whole_gradient = width if stage == 1 else 0  # ZeRO-1 keeps it on the device until the step ends.
    state = (masters + job.optimizer.state_bytes + 4) * share(1, "offload_optimizer") + whole_gradient
    hidden = base_of(model).get_input_embeddings().weight.shape[1]
    # A layer keeps about the input and the output of each of its matrix products.
    per_layer = sum(part.in_features + part.out_features for part in linear) / max(1, len(layers))
    at_once = len(layers) if job.memory.gradient_checkpointing is False else 2
    return Estimate(
        str(counts),
        (counts.total * width - saved) * share(3, "offload_param"),
        counts.trainable * state,
        math.ceil(job.longest_row / job.placement.ranks_per_row * width * (at_once * per_layer + len(layers) * hidden)),
        estimate(job.of_frozen(*job.resident_reference)).weights if job.resident_reference else 0.0,
    )
