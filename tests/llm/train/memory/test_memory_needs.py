"""Sizing against the memory that passes really hold."""

import gc
import json

import numpy as np
import pytest
import torch
from jobs import ZERO3, shared_ranks
from tiny import SIZES, save_tiny_model, tiny_causal_lm, write_rows
from torch.multiprocessing.reductions import StorageWeakRef
from toy_models import chat

from swift.config.train import TrainArguments
from swift.llm.data.batching.micro_batch import collate
from swift.llm.data.rows import Sequence
from swift.llm.model.adapters.tuning import tune
from swift.llm.model.objective import ForwardPath, Objective
from swift.llm.model.settings import TuningSettings
from swift.llm.tasks.sft import Sft
from swift.llm.train.memory import planner, probe
from swift.llm.train.memory.sizing import Footprint, SizingLimits, choose_sizing
from swift.pipelines.train.worker import TrainWorker
from swift.ray import RayHelper

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 2048}


def batch_of(tokens):
    return collate(
        [Sequence(np.resize(np.arange(9, 200, dtype=np.int32), tokens), np.arange(tokens) > 0)], padded=False
    )


def held_by_layers(objective, forward):
    """The bytes that the layers have saved, that are alive when the forward pass ends, and that no parameter holds."""
    saved, hooks = {}, []

    def note(tensor):
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor

    for layer in objective.layers:
        noting = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        hooks += [layer.register_forward_pre_hook(lambda *_, noting=noting: noting.__enter__())]
        hooks += [layer.register_forward_hook(lambda *_, noting=noting: noting.__exit__())]
    output = forward()
    for hook in hooks:
        hook.remove()
    of_weights = {StorageWeakRef(weight.untyped_storage()) for weight in objective.parameters()}
    return output, sum(size for storage, size in saved.items() if not storage.expired() and storage not in of_weights)


def predicted(footprint, tokens):
    return footprint.layers * (footprint.layer_fixed + tokens * (footprint.layer + footprint.layer_pairs * tokens))


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_the_footprint_holds_the_copies_of_fused_experts_that_lora_makes(tuner):
    settings = TrainArguments(model="m", dataset="d", tuner_type=tuner).settings(TuningSettings)
    model = tune(tiny_causal_lm("qwen3_moe", **EXPERTS), settings, None)
    objective = Objective(model.model, Sft())
    objective.take(ForwardPath(False, "fused"))
    trial_pass = lambda batch: (objective(batch)[0] * 0).backward()  # noqa: E731
    footprint = probe.measure(objective, batch_of(29), trial_pass, torch.device("cpu"))
    assert not any(weight.grad.any() for weight in objective.parameters() if weight.grad is not None)
    for tokens in (11, 149):
        _, held = held_by_layers(objective, lambda tokens=tokens: objective(batch_of(tokens)))
        assert predicted(footprint, tokens) == pytest.approx(held, rel=0.02)


def test_layers_are_recomputed_to_make_room_for_their_copies_of_weights():
    footprint = Footprint(layers=48, layer=1e5, layer_pairs=0, layer_input=4e3, rest=1e4, layer_fixed=1.2e9)
    sizing = choose_sizing(footprint, 40e9, SizingLimits(longest=2000, efficient=4096, most=4096))
    kept = 48 - sizing.checkpointed + 2
    assert sizing.tokens == 4096
    assert kept * (1.2e9 + 4096e5) < 40e9 < (kept + 2) * (1.2e9 + 4096e5)


@RayHelper.worker(group="default")
class MeasuredWorker(TrainWorker):
    """Measures one more pass of each job before its model goes."""

    @RayHelper.function(group="default")
    def unload(self):
        trainer = self.trainer
        engine, objective = trainer.engine, trainer.objective
        fit = planner.MemoryPlanner(trainer.job, objective, engine, trainer.parallel, trainer.loader)
        footprint = probe.measure(objective, batch_of(29), fit.trial_pass, trainer.parallel.device)
        gradients = sum(weight.grad.nbytes for weight in objective.parameters() if weight.grad is not None)
        shards = 4 * sum(shard.length for shard in engine.shards())
        _, held = held_by_layers(objective, lambda: engine.forward(batch_of(53)))
        reserved = fit._state_bytes(with_gradients=True) - fit._state_bytes(with_gradients=False)
        self.found = {"pass": (predicted(footprint, 53), held), "gradients": (reserved, gradients + shards)}
        super().unload()

    @RayHelper.function(group="default", collect="first")
    def findings(self):
        return self.found


@pytest.mark.slow
@pytest.mark.full
def test_sharded_engines_are_sized_for_what_they_keep_whole(tiny_model, uneven_chats, tmp_path_factory, tmp_path):
    experts = save_tiny_model(tmp_path, tiny_causal_lm("qwen3_moe", **EXPERTS))
    # By default ZeRO-3 would keep all of so small a model gathered.
    limits = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    zero3 = {"zero_optimization": ZERO3["zero_optimization"] | limits}
    with shared_ranks(2, tiny_model, uneven_chats, tmp_path_factory, MeasuredWorker) as jobs:
        for stage, dtype in ("zero1", "float32"), ("zero1", "bfloat16"), ("zero2", "float32"):
            jobs.run(deepspeed=stage, torch_dtype=dtype, tuner_type="full", max_steps=1)
            reserved, real = jobs.worker.findings()["gradients"]
            print(stage, dtype, reserved, real)
            assert reserved == real
        for flags in {"tuner_type": "full"}, {"target_modules": ["q_proj"]}:
            jobs.run(model=experts, deepspeed=zero3, max_steps=1, **flags)
            expected, held = jobs.worker.findings()["pass"]
            print(flags, expected, held)
            assert expected == pytest.approx(held, rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_job_fills_the_gpu_memory_that_it_is_given_and_no_more(one_process, tmp_path, monkeypatch, tuner):
    """Without recomputation, a step's rows would need several times the room."""
    room, device = 3 * 2**30, torch.device("cuda", 0)
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 8, "head_dim": 128}
    model = tiny_causal_lm(sizes=SIZES | sizes | {"initializer_range": 0.02, "max_position_embeddings": 4096})
    data = write_rows(tmp_path / "rows.jsonl", [chat("a" * 100, "b" * (300 + 29 * row)) for row in range(64)])
    gc.collect()
    torch.cuda.empty_cache()
    before, tried, fits = torch.cuda.memory_allocated(device), [], planner.MemoryPlanner._worst_batch_fits
    monkeypatch.setattr(planner, "free_bytes", lambda _: room + before - torch.cuda.memory_allocated(device))
    monkeypatch.setattr(
        planner.MemoryPlanner, "_worst_batch_fits", lambda *args: tried.append(fits(*args)) or tried[-1]
    )
    flags = {"max_tokens_per_micro_batch": None, "gradient_accumulation_steps": 32, "max_steps": 3, "use_cpu": False}
    dtype = "bfloat16" if torch.cuda.get_device_capability()[0] >= 8 else "float16"
    folder = save_tiny_model(tmp_path / "model", model)
    run = one_process.run(model=folder, dataset=data, tuner_type=tuner, torch_dtype=dtype, save_strategy="no", **flags)
    chosen = json.loads((run.folder / "args.json").read_text())["max_tokens_per_micro_batch"]
    assert tried == [True]
    assert 0.4 * room < torch.cuda.max_memory_allocated(device) - before <= room, f"{chosen} tokens per micro-batch"
