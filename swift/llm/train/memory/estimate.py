"""The memory that a rank will need, worked out from a model without weights."""

import math
from dataclasses import dataclass

import torch

from swift.llm.model.adapters.tuning import prepare_for, tune
from swift.llm.model.config import quantized_by
from swift.llm.model.loading.load import empty_model
from swift.llm.model.parameters import count_parameters
from swift.llm.model.settings import TuningSettings
from swift.llm.model.structure import base_of, language_layers
from swift.llm.parallel.optimizer import state_bytes
from swift.llm.train.planning.deepspeed_config import stage_of
from swift.llm.train.planning.plan import Job


@dataclass(frozen=True)
class Estimate:
    parameters: str
    weights: float
    training_state: float
    activations: float
    """Of the longest row, with every layer recomputed unless the flags forbid it."""

    @property
    def total(self) -> float:
        return self.weights + self.training_state + self.activations


def estimate(job: Job) -> Estimate:
    """This also finds the mistakes in the flags that name modules."""
    args, model = job.args, empty_model(job.source)
    folder = None if args.tuner_type == "full" else job.start.weights
    if adapter := prepare_for(model, job.source, folder) if folder else None:
        adapter.config.init_lora_weights = True
    with torch.device("meta"):  # The other ways to begin an adapter read the weights.
        model = tune(model, args.settings(TuningSettings, init_weights="true"), adapter, bool(args.fsdp)).model
    counts, config, width = count_parameters(model), job.source.config(), getattr(torch, str(args.torch_dtype)).itemsize
    layers = language_layers(base_of(model))
    linear = [part for layer in layers for part in layer.modules() if isinstance(part, torch.nn.Linear)]
    frozen = [part for part in linear if not part.weight.requires_grad]
    bits = (8 if config.quantization_config.get("load_in_8bit") else 4) if quantized_by(config) else args.bits
    saved = sum(part.weight.numel() for part in frozen) * (width - bits / 8) if bits else 0

    stage, zero = stage_of(job.deepspeed or {}), (job.deepspeed or {}).get("zero_optimization", {})
    stage = 3 if args.fsdp else stage

    def share(from_stage: int, offload: str = "") -> float:
        is_offloaded = job.on_gpu and zero.get(offload, {}).get("device") == "cpu"
        return 0.0 if is_offloaded else 1 / job.ranks if stage >= from_stage else 1.0

    masters = 4 * (width < 4 or bool(job.deepspeed))
    whole_gradient = width if stage == 1 else 0  # ZeRO-1 keeps it on the device until the step ends.
    state = (masters + state_bytes(args) + 4) * share(1, "offload_optimizer") + whole_gradient
    hidden = base_of(model).get_input_embeddings().weight.shape[1]
    # A layer keeps about the input and the output of each of its products.
    of_a_layer = sum(part.in_features + part.out_features for part in linear) / max(1, len(layers))
    at_once = len(layers) if args.gradient_checkpointing is False else 2
    longest = max(int(store.tokens.max()) for store in (job.data.train, job.data.validation) if store)
    return Estimate(
        str(counts),
        (counts.total * width - saved) * share(3, "offload_param"),
        counts.trainable * state,
        math.ceil(longest * width * (at_once * of_a_layer + len(layers) * hidden)),
    )
