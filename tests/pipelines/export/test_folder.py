"""An export is whole or absent, on a disk that really fills up and in a process that is really killed."""

import subprocess
import sys

import pytest
from network import needs_root
from tiny import save_tiny_model, tiny_causal_lm

from swift.cli.main import main
from swift.pipelines.export.folder import whole_folder

_KILLED_AT_A_RENAME = """
import os, signal, sys
from pathlib import Path
from swift.pipelines.export.folder import whole_folder

left = int(sys.argv[2])
def count(event, _):
    global left
    if event == "os.rename" and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
with whole_folder(Path(sys.argv[1])) as draft:
    for name in ("config.json", "model.safetensors"):
        (draft / name).write_text("new")
"""
_ON_FULLER_DISKS = """
import subprocess, sys
from pathlib import Path
from swift.cli.main import main

disk = Path(sys.argv[1])
for pages in range(1, 60, 2):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={4 * pages}k", "tmpfs", disk], check=True)
    print("RESULT", main(["export", f"--output_dir={disk}/out", *sys.argv[2:]]), len([*disk.iterdir()]), flush=True)
"""


def contents(folder):
    return {path.name: path.read_text() for path in folder.glob("*")}


@pytest.mark.slow
@pytest.mark.parametrize("renames", range(3))
def test_a_kill_leaves_no_mixed_folder_and_the_next_export_loses_none_of_the_users_files(tmp_path, renames):
    (target := tmp_path / "out").mkdir()
    for name in ("config.json", "old.safetensors", "notes.txt"):
        (target / name).write_text("old")
    old, new = contents(target), {"config.json": "new", "model.safetensors": "new"}
    assert subprocess.run([sys.executable, "-c", _KILLED_AT_A_RENAME, target, str(renames)]).returncode == -9
    assert contents(target) == [old, {}, new][renames]
    with whole_folder(target) as draft:
        (draft / "config.json").write_text("newer")
    assert (contents(target), [*tmp_path.iterdir()]) == ({"config.json": "newer", "notes.txt": "old"}, [target])


@pytest.mark.slow
@pytest.mark.full
@needs_root
def test_whichever_file_fills_the_disk_nothing_is_left_and_the_cause_is_named(tmp_path):
    model = save_tiny_model(tmp_path / "base", tiny_causal_lm("llama"))
    (disk := tmp_path / "disk").mkdir()
    words = ["unshare", "--mount", sys.executable, "-c", _ON_FULLER_DISKS, disk, f"--model={model}", "--to_ollama"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    outcomes = [line for line in result.stdout.splitlines() if line.startswith("RESULT")]
    assert set(outcomes) == {"RESULT 1 0", "RESULT 0 1"}
    assert result.stderr.count("No space left on device") == outcomes.count("RESULT 1 0")


def test_an_export_never_replaces_what_it_reads(tiny_model):
    assert main(["export", f"--model={tiny_model}", "--to_ollama", f"--output_dir={tiny_model}", "--exist_ok"]) == 2
    assert (tiny_model / "model.safetensors").exists()
