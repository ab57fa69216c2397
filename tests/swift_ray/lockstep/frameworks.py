"""Trains a tiny model for three steps with each framework named. `broken` gives rank 1 a fourth."""

import os
import sys

import torch
import torch.distributed as dist

ODD = os.environ["RANK"] == "1" and sys.argv[1] == "broken"
STEPS = 4 if ODD else 3


def model():
    return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    net = accelerator.prepare(model())
    for _ in range(STEPS):
        accelerator.backward(net(torch.ones(8)).sum())  # here
    assert accelerator.num_processes == 2


def trainer():
    from transformers import Trainer, TrainingArguments

    class Regression(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    args = TrainingArguments("trained", use_cpu=True, max_steps=STEPS, report_to=[], save_strategy="no")
    Trainer(Regression(8, 1), args, train_dataset=[{"x": torch.ones(8)}] * 128).train()  # here
    assert args.world_size == 2


def deepspeed():
    import deepspeed

    deepspeed.init_distributed("gloo")
    net = model()
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    engine = deepspeed.initialize(model=net, optimizer=torch.optim.SGD(net.parameters(), 0.01), config=config)[0]
    for _ in range(STEPS):
        loss = engine(torch.ones(1, 8)).sum()  # here
        engine.backward(loss)
        engine.step()


def fsdp():
    from torch.distributed.fsdp import fully_shard

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    net = fully_shard(model(), mesh=dist.init_device_mesh("cpu", (2,)))
    for _ in range(STEPS):
        net(torch.ones(8)).sum().backward()  # here


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name]()
        print(f"{name} ended")
