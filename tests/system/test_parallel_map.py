import os
import subprocess
import sys
from operator import call

import psutil
import pytest

from swift.config.errors import SwiftError
from swift.system.parallel_map import parallel_map


def test_results_come_in_order():
    assert list(parallel_map(str, range(20), 3)) == [(number, str(number)) for number in range(20)]


def test_work_is_spread_over_that_many_processes_which_then_end():
    workers = {pid for _, pid in parallel_map(call, [os.getpid] * 9, 3)}
    assert len(workers - {os.getpid()}) == 3
    assert not any(map(psutil.pid_exists, workers))


def test_the_first_error_in_order_is_raised():
    with pytest.raises(ValueError, match="first"):
        list(parallel_map(int, ["1", "first", "second"], 3))


def test_a_dead_worker_is_an_error_and_not_a_hang():
    with pytest.raises(SwiftError, match="status 7"):
        list(parallel_map(os._exit, [7, 7], 2))


def test_an_unguarded_script_runs_once_and_its_workers_end_when_it_is_killed(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import os\n"
        "from swift.system.parallel_map import parallel_map\n"
        "print('started', flush=True)\n"
        "results = parallel_map(str, range(9), 2)\n"
        "next(results)\n"
        "os.kill(os.getpid(), 9)\n"
    )
    # The workers share these pipes, so this returns only once they are gone.
    job = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=30)
    assert (job.stdout, job.stderr) == ("started\n", "")
