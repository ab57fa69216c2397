"""Which threads and processes a waiting thread is found to wait for. A logger runs beside each."""

import asyncio
import gc
import logging
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from swift.ray.lockstep import stacks
from swift.ray.lockstep.observe.awaited import Search
from swift.ray.lockstep.observe.frames import innermost, no_collection
from swift.ray.lockstep.observe.main_thread import MainThread
from swift.ray.lockstep.observe.monitor import Monitor
from swift.ray.lockstep.snapshot import Awaited, Snapshot


def log(stop):
    while not stop.wait(0.01):
        pass


def provide(job, then=lambda: None):
    job.provider = threading.current_thread()
    job.gate.acquire()
    then()


def start(job, then=lambda: None):
    (thread := threading.Thread(target=provide, args=(job, then))).start()
    return thread


def child(job):
    job.child = subprocess.Popen(["sleep", "60"], stdout=subprocess.PIPE)
    return job.child


def joins(job):
    thread = start(job)
    thread.join()


def gets_from_a_queue(job):
    batches = queue.Queue()
    start(job, lambda: batches.put(1))
    batches.get()


def gets_from_a_simple_queue(job):
    batches = queue.SimpleQueue()
    start(job, lambda: batches.put(1))
    batches.get()


def waits_for_an_event(job):
    ready = threading.Event()
    start(job, ready.set)
    ready.wait()


def waits_for_a_future(job):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(provide, job).result()


def takes_futures_as_completed(job):
    with ThreadPoolExecutor(1) as pool:
        list(as_completed([pool.submit(provide, job)]))


def awaits_a_thread(job):
    asyncio.run(asyncio.to_thread(provide, job))


def polls_a_thread(job):
    thread = start(job)
    while thread.is_alive():
        time.sleep(0.01)


def polls_a_list(job):
    results = []
    start(job, lambda: results.append(1))
    while not results:
        time.sleep(0.01)


def waits_for_a_child(job):
    child(job).wait()


def reads_from_a_child(job):
    process = child(job)
    process.stdout.read()


def polls_a_child(job):
    process = child(job)
    while process.poll() is None:
        time.sleep(0.01)


def calls_waitpid(job):
    os.waitpid(child(job).pid, 0)


def joins_a_thread_that_waits_for_a_child(job):
    job.provider = threading.Thread(target=waits_for_a_child, args=(job,))
    job.provider.start()
    job.provider.join()


def joins_a_process(job):
    job.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    job.child.start()
    job.child.join()


def sleeps_in_a_loop(job):
    for _ in job.steps:
        time.sleep(0.01)


def waits_for_the_loggers_own_event(job):
    job.stop.wait()


class Trainer:
    def __init__(self, job):
        self.job, self.batches, self.lines = job, queue.Queue(), []
        self.job.release = lambda: self.batches.put(None)

    def note(self):
        self.lines.clear()

    def beat(self, stop):
        while not stop.wait(0.01):
            self.note()


def waits_beside_its_own_objects_heartbeat(job):
    trainer = Trainer(job)
    threading.Thread(target=trainer.beat, args=(job.stop,)).start()
    trainer.batches.get()


def opens_a_fifo(job):
    open(job.fifo).close()


@pytest.fixture
def job(tmp_path):
    job = SimpleNamespace(gate=threading.Semaphore(0), stop=threading.Event(), provider=None, child=None)
    job.steps, job.fifo = iter(job.stop.is_set, True), tmp_path / "fifo"
    os.mkfifo(job.fifo)
    job.threads_before = set(threading.enumerate())
    threading.Thread(target=log, args=(job.stop,)).start()
    yield job
    job.stop.set()
    job.gate.release()
    getattr(job, "release", bool)()
    os.close(os.open(job.fifo, os.O_RDWR))
    if job.child:
        with suppress(psutil.Error):
            psutil.Process(job.child.pid).kill()
    deadline = time.monotonic() + 5
    while set(threading.enumerate()) - job.threads_before and time.monotonic() < deadline:
        time.sleep(0.01)


def awaited_by(wait, job, expected):
    """Looks until the threads have settled into their waits."""
    (main := threading.Thread(target=wait, args=(job,))).start()
    deadline = time.monotonic() + 5
    while True:
        time.sleep(0.05)
        with no_collection():
            threads = {
                t: frame for t in set(threading.enumerate()) - job.threads_before if (frame := innermost(t.ident))
            }
            found = Search(threads, lambda _: "polls" in wait.__name__ or "loop" in wait.__name__).awaited_by(main)
        found.threads.discard(main)
        if (found.threads, found.processes) == expected() or time.monotonic() > deadline:
            return found


@pytest.mark.parametrize(
    "wait",
    [
        *(joins, gets_from_a_queue, gets_from_a_simple_queue, waits_for_an_event, waits_for_a_future),
        *(takes_futures_as_completed, awaits_a_thread, polls_a_thread, polls_a_list, waits_for_a_child),
        *(reads_from_a_child, polls_a_child, calls_waitpid, joins_a_thread_that_waits_for_a_child, joins_a_process),
    ],
)
def test_what_a_thread_waits_for_is_found_and_the_logger_is_not(job, wait):
    def expected():
        return {job.provider} - {None}, {job.child.pid} if job.child else set()

    found = awaited_by(wait, job, expected)
    assert job.provider or job.child
    assert (found.threads, found.processes) == expected()


@pytest.mark.parametrize(
    "wait", [sleeps_in_a_loop, waits_for_the_loggers_own_event, waits_beside_its_own_objects_heartbeat, opens_a_fifo]
)
def test_a_thread_that_nobody_will_wake_waits_for_nobody(job, wait):
    found = awaited_by(wait, job, lambda: (set(), set()))
    assert (found.threads, found.processes, found.anyone) == (set(), set(), False)


def test_a_logger_that_a_polling_loop_shares_is_not_awaited(job):
    logger = logging.getLogger("shared")

    def beat(stop):
        while not stop.wait(0.01):
            logger.debug("alive")

    def polls_for_a_file(job):
        while job.fifo.exists() and next(job.steps, True) is False:
            logger.debug("waiting")
            time.sleep(0.01)

    threading.Thread(target=beat, args=(job.stop,)).start()
    assert awaited_by(polls_for_a_file, job, lambda: (set(), set())).threads == set()


def test_a_thread_under_a_profile_hook_keeps_its_variables(job):
    def profiled(job):
        kept = "kept"
        sys.setprofile(lambda *_: sys.setprofile(None) or job.gate.acquire())
        abs(0)
        job.seen = locals().get("kept"), kept
        job.done.set()

    job.done = threading.Event()
    awaited_by(profiled, job, lambda: (set(), set()))
    job.gate.release()
    assert job.done.wait(5)
    assert job.seen == ("kept", "kept")


def test_looking_at_a_thread_keeps_none_of_its_objects_alive(job):
    class Tensor:
        pass

    def frees_a_tensor(job):
        tensor = Tensor()
        job.reference = weakref.ref(tensor)
        job.gate.acquire()
        del tensor
        job.freed.set()
        job.stop.wait()

    job.freed = threading.Event()
    awaited_by(frees_a_tensor, job, lambda: (set(), set()))
    gc.disable()
    try:
        job.gate.release()
        assert job.freed.wait(5)
        assert job.reference() is None
    finally:
        gc.enable()


def test_a_silent_probes_last_wait_is_not_believed(tmp_path):
    monitor, logger = Monitor(("UNUSED", ""), tmp_path), 4242
    mailbox, meter = monitor.watch({0: os.getpid()})[0], monitor._watches[0].meter
    mailbox.write_snapshot(Snapshot(awaited=Awaited(processes=frozenset([logger]))))
    with mock.patch.object(meter, "measure", return_value=None) as measure, mock.patch.object(stacks, "from_outside"):
        monitor.read()
        os.utime(mailbox.snapshot, (0, 0))
        monitor.read()
    assert [call.args[1].processes for call in measure.call_args_list] == [{logger}, set()]


def test_looking_at_a_thread_never_delays_the_end_of_its_guards():
    """Printing a tensor keeps a guard of the dispatcher in a variable, whose late end breaks a later operation."""
    late, stop = [], threading.Event()

    class Guard:
        def __del__(self):
            if threading.current_thread() is not worker:
                late.append(threading.current_thread())

    def guarded():
        guard = Guard()  # noqa: F841
        return sum(time.sleep(0) or 1 for _ in range(3))

    def work():
        while not stop.is_set():
            guarded()

    worker, interval = threading.Thread(target=work), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    worker.start()
    try:
        for _ in range(3000):
            with no_collection():
                Search({worker: innermost(worker.ident)}, lambda _: True).awaited_by(worker)
                for frame in innermost(worker.ident).outwards():
                    frame.variables()
    finally:
        stop.set()
        worker.join()
        sys.setswitchinterval(interval)
    assert late == []


@pytest.mark.parametrize(("costs", "searched_at"), [([0.1, 0, 0, 0], [0, 1, 2, 3]), ([0.1, 0.1, 0.1], [0, 1, 11])])
def test_searches_pause_when_they_are_costly_but_not_after_one_outlier(costs, searched_at):
    tracker, spent, seen = MainThread(threading.current_thread()), [], []

    def search(*_):
        seen.append(now)
        spent.append(costs[len(spent)])

    clock = mock.patch("time.thread_time", side_effect=lambda: sum(spent))
    with clock, mock.patch.object(tracker, "_search", search):
        for now in range(searched_at[-1] + 1):
            tracker.search([], now + now / 100)
    assert seen == searched_at


def test_an_iterator_whose_tuple_has_an_empty_slot_is_walked_without_a_crash():
    program = """
from itertools import zip_longest
from swift.ray.lockstep.observe.references import DEPTH, walk
longer = iter([1, 2])
next(pairs := zip_longest([], longer))
print(id(longer) in walk([pairs], DEPTH)[0])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stdout) == (0, "True\n")
