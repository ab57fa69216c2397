"""Optimizers and callbacks, sound and faulty, as a file of --external_plugins."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from swift.callbacks import TrainerCallback, callbacks_map
from swift.optimizers import OptimizerCallback, optimizers_map


class CountingLion(torch.optim.Optimizer):
    """Keeps a Python number for each tensor and one for each group, beside a tensor."""

    def __init__(self, groups, lr, decay):
        super().__init__(groups, {"lr": lr, "steps": 0, "decay": decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                momentum = state.setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.5)
                weight.sub_(
                    (100 * momentum).tanh() * group["lr"] * state["count"] / (1 + group["decay"] * group["steps"])
                )


def by_shape(model, rate, decay=0):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    matrices, others = ([weight for weight in weights if (weight.ndim > 1) == wanted] for wanted in (True, False))
    return CountingLion([{"params": matrices}, {"params": others, "lr": 3 * rate}], rate, decay)


def optimizer(name, create):
    methods = {"create_optimizer": lambda self, model=None: create(model, self.args.learning_rate)}
    optimizers_map[name] = type(name, (OptimizerCallback,), methods)


optimizer("lion", by_shape)
optimizer("decaying", lambda model, rate: by_shape(model, rate, decay=1))
optimizer("adafactor", lambda model, rate: torch.optim.Adafactor(model.parameters(), rate))
optimizer("partial", lambda model, rate: torch.optim.SGD([*model.parameters()][:1], rate))
optimizer("pair", lambda model, rate: (torch.optim.SGD(model.parameters(), rate), None))


class Scheduled(OptimizerCallback):
    def create_scheduler(self, num_training_steps, optimizer):
        return None


optimizers_map["scheduled"] = Scheduled


class Journal(TrainerCallback):
    """Each rank writes down its events."""

    def _write(self, event, state, **facts):
        with Path(self.args.output_dir, f"events-{self.args.process_index}.jsonl").open("a") as file:
            file.write(json.dumps([event, state.global_step, facts]) + "\n")

    def on_train_begin(self, args, state, control, **kwargs):
        self._write("train_begin", state)

    def on_epoch_begin(self, args, state, control, **kwargs):
        self._write("epoch_begin", state)

    def on_step_begin(self, args, state, control, **kwargs):
        self._write("step_begin", state)

    def on_step_end(self, args, state, control, **kwargs):
        self._write("step_end", state)

    def on_epoch_end(self, args, state, control, **kwargs):
        self._write("epoch_end", state)

    def on_log(self, args, state, control, logs, **kwargs):
        self._write("log", state, loss=logs.get("loss"))

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        self._write("evaluate", state, loss=metrics["eval_loss"])

    def on_save(self, args, state, control, **kwargs):
        self._write("save", state, is_there=Path(args.output_dir, f"checkpoint-{state.global_step}").is_dir())

    def on_train_end(self, args, state, control, **kwargs):
        self._write("train_end", state)


class LastRankAsks(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if args.process_index == args.world_size - 1:
            control.should_evaluate = control.should_log = state.global_step == 2
            control.should_save = state.global_step == 1
            control.should_training_stop = state.global_step == 3


class Generates(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        assert model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 5)


class ReducesAlone(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.is_world_process_zero and state.global_step == 2:
            dist.all_reduce(torch.zeros(4, dtype=torch.long))  # alone


class Dies(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if (state.global_step, args.process_index) == (3, 1):
            os.kill(os.getpid(), 9)


class Dawdles(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        time.sleep(args.process_index)


class SlowLayer(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        mlp = next(module for name, module in model.named_modules() if name.endswith("mlp"))
        mlp.register_forward_hook(lambda *_: time.sleep(args.process_index))


class Substeps(TrainerCallback):
    def on_substep_end(self, args, state, control, **kwargs):
        pass


callbacks_map.update(journal=Journal, asks=LastRankAsks, generates=Generates, alone=ReducesAlone, substeps=Substeps)
callbacks_map.update(dies=Dies, dawdles=Dawdles, slow_layer=SlowLayer)
callbacks_map["patience"] = transformers.EarlyStoppingCallback(early_stopping_patience=2, early_stopping_threshold=99)
