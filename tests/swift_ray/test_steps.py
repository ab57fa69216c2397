"""The RayHelper contract, and legal patterns that the guard must leave alone, on one shared set of ranks."""

import os
import signal
import time

import psutil
import pytest

import swift.ray
from swift.config.errors import UsageError
from swift.ray import RayHelper

pytestmark = pytest.mark.slow
STALL = 5
GROUPS = {
    "nproc_per_node": 3,
    "main": {"device": "cpu", "ranks": "3", "workers": ["default"]},
    "side": {"device": "CPU", "ranks": 1, "workers": ["judge"]},
}


def rank():
    return int(os.environ["RANK"])


class Base:
    @RayHelper.function("default")
    def greet(self):
        return "base"


@RayHelper.worker(group=["default", "judge"])
class Parent(Base):
    def __init__(self):
        self.calls = []
        self.join()
        self.prepare_judge()

    @RayHelper.function("default")
    def join(self):
        import torch.distributed as dist

        dist.init_process_group()
        self.calls.append("join")

    @RayHelper.function("judge")
    def prepare_judge(self):
        self.calls.append("prepare_judge")


class Worker(Parent):
    def __init__(self, label):
        super().__init__()
        self.label = label

    def greet(self):
        return ["override", *super().greet()]

    @RayHelper.function("default")
    def run(self, function):
        return function(self)

    @RayHelper.function("judge")
    def run_judge(self, function):
        return function(self)

    @RayHelper.function("default", dispatch="slice")
    def parts(self, items, tag=None):
        return rank(), items, tag

    @RayHelper.function("default", dispatch="slice", collect="flatten")
    def double(self, items):
        return [2 * item for item in items]

    @RayHelper.function("default", dispatch=lambda n, i, base: ((base + i,), {"n": n}), collect=sum)
    def custom(self, value, n):
        return value * n

    @RayHelper.function("default", collect="first")
    def info(self):
        self.informed = True
        return rank()

    @RayHelper.function("default", execute="first")
    def alone(self, seconds=0):
        time.sleep(seconds)
        self.was_alone = True
        return rank()


@pytest.fixture(scope="module")
def worker():
    RayHelper.initialize(GROUPS, private=True, stall_timeout=STALL)
    yield Worker("a")
    RayHelper.teardown()


@pytest.fixture(autouse=True)
def detach():
    yield
    RayHelper.attach()


def test_init_runs_everywhere_and_skips_the_calls_of_other_groups(worker):
    assert (worker.label, worker.calls) == ("a", [])
    assert worker.run(lambda self: (self.label, self.calls)) == [("a", ["join"])] * 3
    assert worker.run_judge(lambda self: (self.calls, os.environ["WORLD_SIZE"])) == [(["prepare_judge"], "1")]
    assert (RayHelper.world_size("default"), RayHelper.device("judge")) == (3, "CPU")


def test_two_items_over_three_ranks_call_all_three(worker):
    assert worker.parts(["x", "y"], tag="whole") == [(0, ["x"], "whole"), (1, ["y"], "whole"), (2, [], "whole")]


def test_dispatch_and_collect_modes(worker):
    assert worker.double(list(range(7))) == [0, 2, 4, 6, 8, 10, 12]
    assert worker.custom(10) == (10 + 11 + 12) * 3
    assert (worker.info(), worker.alone()) == (0, 0)
    marks = worker.run(lambda self: (self.informed, hasattr(self, "was_alone")))
    assert marks == [(True, True), (True, False), (True, False)]


def test_inside_a_worker_a_decorated_call_is_plain(worker):
    assert worker.run(lambda self: self.double([1, 2])) == [[2, 4]] * 3


def test_an_override_can_call_its_parents_step(worker):
    assert worker.greet() == ["override", "base", "base", "base"]


def test_ranks_get_torchruns_variables_and_the_drivers_surroundings(worker):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "CUDA_VISIBLE_DEVICES", "HOME")
    home = os.path.expanduser("~")
    assert worker.run(lambda _: [os.environ[name] for name in names]) == [
        [str(rank), str(rank), "3", "3", "127.0.0.1", "", home] for rank in range(3)
    ]
    assert worker.run(lambda _: os.getcwd()) == [os.getcwd()] * 3
    assert len(set(worker.run(lambda _: hash("one seed")))) == 1


def test_steps_run_on_the_main_thread(worker):
    worker.run(lambda _: signal.signal(signal.SIGUSR1, signal.SIG_IGN) and None)


def test_everything_listens_and_connects_on_loopback(worker):
    sockets = [socket for child in psutil.Process().children(recursive=True) for socket in child.net_connections()]
    assert any(socket.status == psutil.CONN_LISTEN for socket in sockets)
    addresses = {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_messages_arrive_in_order_before_the_step_returns(worker):
    received = []
    RayHelper.attach(on_message=lambda *message: received.append(message))
    worker.run(lambda _: [swift.ray.send(number) for number in range(300)])
    for sender in range(3):
        assert [number for rank, number in received if rank == sender] == list(range(300))


def test_a_message_arrives_while_the_step_is_running(worker, tmp_path):
    def wait_for_answer(_):
        swift.ray.send("here")
        while not (tmp_path / str(rank())).exists():
            time.sleep(0.01)

    RayHelper.attach(on_message=lambda rank, _: (tmp_path / str(rank)).touch())
    worker.run(wait_for_answer)


def test_output_goes_to_the_terminal_or_else_to_the_folder(worker, tmp_path, capfd):
    worker.run(lambda _: print("seen"))
    assert sorted(capfd.readouterr().out.splitlines()) == [f"[rank {rank}] seen" for rank in range(3)]
    RayHelper.attach(tmp_path)
    worker.run(lambda _: os.write(2, b"from C\n"))
    assert capfd.readouterr() == ("", "")
    assert (tmp_path / "logs" / "main-rank-2.log").read_text() == "from C\n"


def test_a_second_instance_has_its_own_ranks_until_it_is_collected(worker):
    @RayHelper.worker(group="judge")
    class Local:
        @RayHelper.function("judge", collect="first")
        def pid(self):
            return os.getpid()

        @RayHelper.function("default")
        def astray(self):
            pass

    other = Local()
    process = psutil.Process(other.pid())
    assert [process.pid] != worker.run_judge(lambda _: os.getpid())
    with pytest.raises(UsageError, match="not a group of its class"):
        other.astray()
    del other
    process.wait(10)


def test_a_process_group_can_be_destroyed_and_made_again(worker):
    def again(_):
        import torch
        import torch.distributed as dist

        dist.destroy_process_group()
        time.sleep(0.3 * rank())  # An early rank would read the others' old addresses.
        dist.init_process_group()
        total = torch.ones(1)
        dist.all_reduce(total)
        return total.item()

    assert worker.run(again) == [3.0] * 3


def test_legal_patterns_raise_no_alarm(worker):
    def patterns(_):
        import torch
        import torch.distributed as dist

        tensor, pair = torch.ones(2), dist.new_group([0, 1])
        if rank() == 0:
            dist.send(tensor, 2)
            dist.broadcast(tensor, 0)
        else:
            if rank() == 2:
                dist.recv(tensor, 0)
            dist.broadcast(tensor, 0)
        dist.monitored_barrier()
        dist.all_to_all_single(torch.empty(6), torch.ones(3 * (rank() + 1)), [1, 2, 3], [rank() + 1] * 3)
        work = dist.all_reduce(tensor, async_op=True)
        time.sleep(1.5 * (rank() == 1))
        work.wait()
        if rank() < 2:  # Rank 2 ends early, and the pair fills the recorder's ring.
            time.sleep(1.5 * rank())
            for _ in range(2100):
                dist.all_reduce(torch.ones(1), group=pair)
            (dist.recv if rank() else dist.send)(torch.ones(1), 1 - rank())
        return tensor.tolist()

    assert worker.run(patterns) == [[3.0, 3.0]] * 3


def test_collectives_of_an_earlier_step_do_not_count_against_execute_first(worker):
    worker.run(lambda _: __import__("torch").distributed.barrier())
    time.sleep(1.5)
    assert worker.alone(1.5) == 0


@pytest.mark.parametrize(
    "work", ["computing", *(pytest.param(work, marks=pytest.mark.full) for work in ("writing", "reporting"))]
)
def test_a_slow_rank_that_works_is_named_and_left_alone(worker, tmp_path, caplog, work):
    def slow(_):
        import torch.distributed as dist

        end = time.monotonic() + 2 * STALL * (rank() == 0)
        while time.monotonic() < end:
            if work == "writing":
                (tmp_path / "shard").write_text("x")
            elif work == "reporting":
                swift.ray.progress()
            if work != "computing":
                time.sleep(0.5)
        dist.barrier()

    worker.run(slow)
    assert "for rank 0, slow but working" in caplog.text
