import errno
import fcntl
import os
from contextlib import suppress

import pytest

from swift.config.errors import SwiftError
from swift.system import resources
from swift.system.files import read_json, replacing, reporting_full_disk, write_json
from swift.system.locks import is_locked, locked


def test_a_write_that_fails_leaves_the_earlier_file_and_no_draft(tmp_path):
    write_json(path := tmp_path / "new" / "a.json", {"text": "汉 \x9b \udc80"})
    with suppress(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("{")
        raise KeyboardInterrupt
    assert read_json(path) == {"text": "汉 \x9b \udc80"}
    assert "汉 \\u009b".encode() in path.read_bytes()
    assert os.listdir(path.parent) == ["a.json"]


@pytest.mark.parametrize(("number", "raised"), [(errno.ENOSPC, SwiftError), (errno.EIO, OSError)])
def test_only_a_full_disk_is_reported_as_one(number, raised):
    with pytest.raises(raised, match=os.strerror(number)), reporting_full_disk("out"):
        raise OSError(number, os.strerror(number))


@pytest.mark.parametrize("name", [".", ".lock"])
def test_a_lock_has_one_holder_and_leaves_no_file(tmp_path, name):
    with locked(path := tmp_path / name):
        with pytest.raises(BlockingIOError), locked(path):
            pass
        assert is_locked(path)
    assert not is_locked(path)
    assert not os.listdir(tmp_path)


def test_a_file_system_without_locks_refuses_nobody(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with locked(tmp_path), locked(tmp_path):
        assert not is_locked(tmp_path)


def test_memory_is_counted_within_the_limit_of_the_container(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert (resources.total_memory(), resources.free_memory()) == (1000, 700)
    (tmp_path / "memory.max").write_text("max\n")
    assert resources.total_memory() >= resources.free_memory() > 1000


@pytest.mark.parametrize(
    ("controller", "limit", "used"), [("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")]
)
def test_a_schedulers_limit_on_an_enclosing_cgroup_counts(tmp_path, monkeypatch, controller, limit, used):
    (membership := tmp_path / "membership").write_text(f"0:{controller}:/slurm/job_7/step_0\n")
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", membership)
    (job := tmp_path / controller / "slurm" / "job_7").mkdir(parents=True)
    (job / limit).write_text("1000\n")
    (job / "memory.stat").write_text(f"{used} 300\ncache 500\n")
    assert (resources.total_memory(), resources.free_memory()) == (1000, 700)
