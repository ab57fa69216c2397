"""What runs beside a rank in a real job. Each of these goes on whatever the main thread does."""

import itertools
import logging
import os
import socket
import subprocess
import tempfile
import threading
import time


def every(seconds, action):
    def repeat():
        for step in itertools.count():
            action(step)
            time.sleep(seconds)

    threading.Thread(target=repeat, daemon=True).start()


def with_wandb(folder):
    import wandb

    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_CONFIG_DIR=folder, WANDB_CACHE_DIR=folder)
    run = wandb.init(mode="offline", dir=folder, settings=wandb.Settings(x_stats_sampling_interval=1, silent=True))
    every(0.5, lambda step: run.log({"beat": step}))


def with_tensorboard(folder):
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(folder, flush_secs=1)
    every(0.5, lambda step: writer.add_scalar("beat", step, step))


def with_tqdm(_):
    """The monitor redraws a bar that has not been updated."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0.5
    bar = tqdm(total=100, maxinterval=0.1)
    every(0.2, lambda _: setattr(bar, "miniters", 10))


def with_thread(folder):
    logger = logging.getLogger("heartbeat")
    logger.addHandler(logging.FileHandler(os.path.join(folder, "log")))
    every(0.2, lambda step: logger.warning("alive %d", step))


def with_child(folder):
    subprocess.Popen(["sh", "-c", "while :; do date >> heartbeat; sleep 1; done"], cwd=folder)


def with_socket(_):
    """The main thread connects, and a side thread sends."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = socket.create_connection(server.getsockname())
        receiver = server.accept()[0]
    every(0.2, lambda _: (sender.sendall(b"alive"), receiver.recv(5)))


def with_busy(folder):
    """It computes, and writes megabytes a second."""

    def dump(_):
        with open(os.path.join(folder, "dump"), "wb") as file:
            file.write(os.urandom(2**21))

    every(0.02, dump)


def start(names, rank):
    """The heavy ones run on the odd rank alone, which spares two cores their start."""
    for name in names:
        if rank == 1 or name not in ("wandb", "tensorboard", "busy"):
            globals()[f"with_{name}"](tempfile.mkdtemp())
