"""Small real scripts that hang or fail, each with a healthy twin. They need three ranks, and know nothing of swift.

    swift run --nproc_per_node 3 scenarios.py broken NAME
    swift run --nproc_per_node 3 scenarios.py healthy NAME...

Rank 1 is the odd one. `# here` marks the line that a report must show for it, and `# waits` for rank 0.
With SCENARIO_WAIT=later, gloo behaves as NCCL does: a collective returns at once, and the rank spins in a later line.
"""

import atexit
import ctypes
import gc
import multiprocessing
import os
import queue
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import loggers
import psutil

SO_ATTACH_FILTER = 26
BACKEND = os.environ.get("SCENARIO_BACKEND", "gloo")
WAITS_LATER = os.environ.get("SCENARIO_WAIT") == "later"
RANK = int(os.environ["RANK"])
ODD = RANK == 1
SLOW = float(os.environ.get("SCENARIO_SLOW", 0))  # How long the slow but healthy work takes.
SLOW_PROGRAM = f"import time\nend = time.monotonic() + {SLOW * ODD}\nwhile time.monotonic() < end: pass"
TIMEOUT = timedelta(seconds=float(limit)) if (limit := os.environ.get("SCENARIO_TIMEOUT")) else None
if BACKEND == "nccl":  # Ranks that claim to be on different hosts may share one GPU.
    os.environ.update(CUDA_VISIBLE_DEVICES="0", NCCL_HOSTID=f"host-{RANK}", NCCL_IB_DISABLE="1")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

DEVICE = "cuda" if BACKEND == "nccl" else "cpu"
UNDER_WAY = []


def ones(size=4, dtype=torch.float32):
    return torch.ones(size, dtype=dtype, device=DEVICE)


def issue(collective, *arguments, **options):
    if work := collective(*arguments, **options, async_op=WAITS_LATER):
        UNDER_WAY.append(work)


def has_finished(work):
    return work.is_completed()


def synchronize():
    if BACKEND == "nccl":
        torch.cuda.synchronize()
    while UNDER_WAY:
        while not has_finished(UNDER_WAY[0]):
            pass
        UNDER_WAY.pop(0).wait()


def reduce(group=None):
    issue(dist.all_reduce, ones(), group=group)  # waits
    synchronize()


def fifo():
    os.mkfifo(path := os.path.join(tempfile.mkdtemp(), "image.png"))
    return path


def until(seconds):
    deadline = time.monotonic() + seconds
    return iter(lambda: time.monotonic() < deadline, False)


# Out of step.


def one_rank_only(broken):
    if ODD or not broken:
        issue(dist.barrier)  # here
        synchronize()


def one_rank_only_in_a_new_group(broken):
    """NCCL connects a group's ranks inside its first collective."""
    group = dist.new_group()
    if ODD or not broken:
        issue(dist.barrier, group)  # here
        synchronize()


def uneven_batches(broken):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, device=DEVICE))
    print(f"training began at {time.time()}")  # DDP's imports take seconds.
    for _ in range(4 if ODD and broken else 3):
        model(ones()).sum().backward() or model.module.bias.grad.item()  # here


def generation_ends_early(broken):
    for _ in range(2 if ODD and broken else 5):
        reduce()


def leaves_and_lingers(broken):
    if ODD and broken:
        dist.destroy_process_group()
        time.sleep(600)  # here
    reduce()


def receive_from_finished(broken):
    if ODD:
        dist.irecv(ones(), 0).wait() and synchronize()  # here
    elif RANK == 0 and not broken:
        dist.send(ones(), 1)


def order_depends_on_process(broken):
    buffers = [ones(4), ones(64)]
    for buffer in reversed(buffers) if ODD and broken else buffers:
        issue(dist.all_reduce, buffer)  # here
        synchronize()


def extra_metric(broken):
    if ODD and broken:
        issue(dist.all_gather, [ones() for _ in range(3)], ones())  # here
        synchronize()
    reduce()


def same_bytes_other_dtype(broken):
    issue(dist.all_reduce, ones(dtype=torch.int32 if ODD and broken else torch.float32))
    for _ in range(40):
        reduce()


def wider_dtype(broken):
    issue(dist.all_reduce, ones(1000, torch.float64 if broken and ODD else torch.float32))  # here
    synchronize()
    reduce()


def crossed_groups_long_unused(broken):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        reduce(group)
    for _ in range(int(os.environ.get("TORCH_FR_BUFFER_SIZE", 2000))):
        reduce()
    print(f"the crossing began at {time.time()}")
    for group in reversed(groups) if broken and ODD else groups:
        reduce(group)  # here


def crossed_groups(broken):
    first, second = dist.new_group(), dist.new_group()
    reduce(first), reduce(second)
    for group in (second, first) if ODD and broken else (first, second):
        issue(dist.all_reduce, ones(), group=group)  # here
        synchronize()


def crossed_handles(broken):
    first, second = dist.new_group(), dist.new_group()
    for group in (second, first) if ODD and broken else (first, second):
        dist.all_reduce(ones(), group=group, async_op=True).wait()  # here


# Errors and deaths.


def load_row(broken):
    if ODD and broken:
        raise ValueError("bad row")  # here


def raises(broken):
    load_row(broken)
    reduce()


def raises_then_sleeps_in_finally(broken):
    try:
        with torch.no_grad():
            raises(broken)
    finally:
        time.sleep(600 if broken else 0)


def raises_then_waits_and_reraises(broken):
    try:
        raises(broken)
    except ValueError:
        threading.Event().wait()
        raise


def raises_then_blocks_at_exit(broken):
    if broken:
        atexit.register(time.sleep, 600)
        threading.Thread(target=time.sleep, args=[600]).start()
    raises(broken)


def exits_with_a_code(broken):
    if ODD and broken:
        sys.exit(7)  # here
    reduce()


def killed(broken):
    if ODD and broken:
        os.kill(os.getpid(), signal.SIGKILL)  # here
    reduce()


def exits_hard(broken):
    if ODD and broken:
        os._exit(9)  # here
    reduce()


def crashes(broken):
    if ODD and broken:
        ctypes.string_at(0)  # here
    reduce()


# Nothing moves.


def sleeps(broken):
    if ODD and broken:
        time.sleep(600)  # here
    reduce()


def sleeps_in_a_loop(broken):
    while ODD and broken:
        time.sleep(0.5)  # here
    reduce()


def waits_for_an_event(broken):
    if ODD and broken:
        threading.Event().wait()  # here
    reduce()


def forked_heartbeat_holds_the_queue(broken):
    def beat(path):
        while True:
            with open(path, "a") as file:
                file.write("alive") and time.sleep(0.5)

    if ODD and broken:
        results = multiprocessing.Queue()
        multiprocessing.Process(target=beat, args=(tempfile.mkstemp()[1],), daemon=True).start()
        results.get()  # here
    reduce()


def prints_for_ever(broken):
    while ODD and broken:
        print("waiting for the data") or time.sleep(0.5)  # here
    reduce()


def is_stopped(broken):
    if ODD and broken:
        os.kill(os.getpid(), signal.SIGSTOP)  # here
    reduce()


def sleeps_with_the_gil(broken):
    if ODD and broken:
        ctypes.PyDLL(None).sleep(600)  # here
    reduce()


def spins_with_the_gil(broken):
    if ODD:
        re.match("(a+)+$", "a" * (60 if broken else 6) + "b")  # here
    reduce()


def others_spin_on_a_handle(broken):
    if ODD and broken:
        time.sleep(600)  # here
    work = dist.all_reduce(ones(), async_op=True)
    while not work.is_completed():
        pass


def read_image(path):
    with open(path, "rb") as file:  # here
        return len(file.read())


def reads_a_fifo(broken):
    read_image(fifo() if ODD and broken else __file__)
    reduce()


def loader_thread_reads_a_fifo(broken):
    images, path = queue.Queue(), fifo() if ODD and broken else __file__
    threading.Thread(target=lambda: images.put(read_image(path)), daemon=True).start()
    images.get()  # here
    reduce()


def loader_process_reads_a_fifo(broken):
    paths = [fifo() if ODD and broken else __file__]
    list(torch.utils.data.DataLoader(paths, batch_size=None, num_workers=1, collate_fn=read_image))  # here
    reduce()


def stale_build_lock(broken):
    from torch.utils.file_baton import FileBaton

    lock = os.path.join(tempfile.mkdtemp(), "lock")
    if ODD and broken:
        FileBaton(lock).try_acquire()  # As by a build that was killed.
    FileBaton(lock).wait()  # here
    reduce()


def own_timeout(broken):
    group = dist.new_group(timeout=timedelta(seconds=1 if broken else 60))
    if ODD and broken:
        time.sleep(600)  # here
    reduce(group)


def meet_again(port):
    port = torch.tensor(port, device=DEVICE)
    dist.broadcast(port, 0)
    dist.destroy_process_group()
    os.environ["MASTER_PORT"] = str(port.item())
    dist.init_process_group(BACKEND, timeout=TIMEOUT)  # here


def port_is_taken(broken):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        if not broken:
            return meet_again(int(os.environ["MASTER_PORT"]))
        return meet_again(squatter.getsockname()[1])


def port_is_never_served(broken):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        if ODD and broken:
            dist.TCPStore("127.0.0.1", mute.getsockname()[1], is_master=False)  # here
    reduce()


def dead_link(broken):
    """Each rank's connections to its peers go mute, as behind a firewall that drops packets."""
    if broken:
        drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))  # A socket filter: `return 0`.
        time.sleep(0.5)
        for connection in psutil.Process().net_connections("tcp"):
            with socket.socket(fileno=os.dup(connection.fd)) as own:
                own.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop_all)))
        time.sleep(0.5)
    reduce()  # here


# Healthy only: slow work on one rank, and legal patterns.


def computes(_):
    for _ in until(SLOW * ODD):
        sum(range(1000))
    reduce()


def computes_in_long_calls(_):
    """Each call keeps the GIL for a second or so."""
    for _ in until(SLOW * ODD):
        sum(range(50_000_000))
    reduce()


def write_slowly(_=None):
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in until(SLOW * ODD):
            file.write(b"x" * 100)
            time.sleep(0.5)
    return 0


def writes_slowly(_):
    write_slowly()
    reduce()


def waits_for_a_writer_thread(_):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(write_slowly).result()
    reduce()


def waits_for_a_loader_thread(_):
    batches = queue.Queue()
    threading.Thread(target=lambda: batches.put(write_slowly())).start()
    batches.get()
    reduce()


def waits_for_a_loader_process(_):
    list(torch.utils.data.DataLoader([0], batch_size=None, num_workers=1, collate_fn=write_slowly))
    reduce()


def waits_on_a_pipe(_):
    results = multiprocessing.Queue()
    multiprocessing.Process(target=lambda: results.put(write_slowly())).start()
    results.get()
    reduce()


def waits_for_a_pipeline(_):
    first = subprocess.Popen([sys.executable, "-c", SLOW_PROGRAM], stdout=subprocess.PIPE)
    subprocess.run(["cat"], stdin=first.stdout, check=True)
    os.popen(f"{sys.executable} -c '{SLOW_PROGRAM}'").read()
    reduce()


def computes_beside_its_collective(_):
    """The others wait in the second group, while rank 1 works with the first one's collective under way."""
    first, second = dist.new_group(), dist.new_group()
    if not ODD:
        return reduce(second), reduce(first)
    work = dist.all_reduce(ones(), group=first, async_op=True)
    for _ in until(SLOW):
        sum(range(1000))
    return reduce(second), work.wait()


def downloads(_):
    def serve(server):
        with server, server.accept()[0] as connection:
            for _ in until(SLOW * ODD):
                connection.sendall(b"x" * 100)
                time.sleep(0.5)

    server = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve, args=(server,)).start()
    with socket.create_connection(server.getsockname()) as connection:
        while connection.recv(100):
            pass
    reduce()


class SlowToFree:
    def __del__(self, clock=time.monotonic, seconds=SLOW * ODD):
        deadline = clock() + seconds
        while clock() < deadline:
            pass


def shuts_down_slowly(_):
    sys.slow_to_free = SlowToFree()


def compiles(_):
    subprocess.run([sys.executable, "-c", SLOW_PROGRAM], check=True)
    reduce()


def reports_progress(_):
    import swift.ray

    for _ in until(SLOW * ODD):
        swift.ray.progress()
        time.sleep(0.5)
    reduce()


def retries(_):
    for attempt in range(2):
        try:
            try:
                load_row(broken=attempt == 0)
            finally:
                time.sleep(2.2 * (ODD and attempt == 0))
            break
        except ValueError:
            if attempt:
                raise
            time.sleep(1)
    reduce()


def collects_garbage_slowly(_):
    """A collection that lets go of the GIL, as freeing a tensor does, under a stack that comes and goes."""

    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0.0002)

    def let_go(*_):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.001)

    usual = gc.get_threshold()
    gc.callbacks.append(let_go)
    gc.set_threshold(30, 10**6)
    for _ in until(SLOW):
        descend(400)
        time.sleep(0.0001)
    gc.set_threshold(*usual)
    reduce()


def legal_patterns(_):
    """Rank 2 is late for each, so that the guard gets a good look at the others."""

    def late():
        time.sleep(1.2 * (RANK == 2))

    pair = dist.new_group([0, 1])
    if RANK < 2:
        reduce(pair)
    late()
    received = ones(sum(range(1, 4)))
    works = [dist.all_to_all_single(received, ones(3 * (RANK + 1)), [1, 2, 3], [RANK + 1] * 3, async_op=True)]
    if RANK == 0:
        works.append(dist.broadcast(ones((2, 2)), 0, async_op=True))
    else:
        works.append(dist.broadcast(ones(4), 0, async_op=True))
    for work in works:
        work.wait()
    late()
    dist.scatter_object_list([None], ["a", "b" * 100, "c" * 9] if RANK == 0 else None)
    dist.gather(ones(), [ones() for _ in range(3)] if RANK == 0 else None)
    dist.all_gather_object([None] * 3, "x" * RANK)
    dist.send(ones(), 1) if RANK == 0 else dist.recv(ones(), 0) if RANK == 1 else None
    for _ in range(int(os.environ.get("TORCH_FR_BUFFER_SIZE", 2000)) + 10):
        reduce()


def coalesced_patterns(_):
    """NCCL records each of these as several entries. gloo has no uneven collectives."""
    sizes = [1, 2, 3] if BACKEND == "nccl" else [2, 2, 2]
    dist.all_gather([ones(size) for size in sizes], ones(sizes[RANK]))
    ring = [dist.P2POp(dist.isend, ones(), (RANK + 1) % 3), dist.P2POp(dist.irecv, ones(), (RANK - 1) % 3)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    time.sleep(2 * (RANK == 2))
    reduce()


def groups_without_names(_):
    store = dist.distributed_c10d._get_default_store()
    for size in (3, 5):
        group = dist.ProcessGroupGloo(dist.PrefixStore(f"own-{size}", store), RANK, 3)
        group.allreduce([torch.ones(size)]).wait()
    time.sleep(1.5 * ODD)
    reduce()


def ends_early(_):
    """It has to come last."""
    pair = dist.new_group([1, 2])
    if RANK == 0:
        sys.exit(0)
    time.sleep(3.5 * ODD)
    reduce(pair)


if __name__ == "__main__":
    mode, *names = sys.argv[1:]
    dist.init_process_group(BACKEND, timeout=TIMEOUT)
    loggers.start(os.environ.get("SCENARIO_LOGGERS", "").split(), RANK)
    for name in names:
        reduce()
        print(f"{name} began at {time.time()}")
        globals()[name](mode == "broken")
    print("done")
    # gloo's thread needs the GIL to free an asynchronous operation's tensor, and aborts if Python is shutting down.
    time.sleep(0.2 * WAITS_LATER)
