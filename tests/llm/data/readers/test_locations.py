"""Folders, globs and hubs. Hugging Face's own client talks to a small server here; ModelScope's is a stand-in."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from rows import GOOD, arguments

from swift.config.errors import UsageError
from swift.llm.data.readers.sources import locate
from swift.llm.model.loading.source import find_model
from swift.llm.model.settings import SourceSettings

CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en/part-*}, {split: test, path: en/held-*}]
- config_name: zh
  data_files: zh.jsonl
---
"""
REPOSITORY = {
    "README.md": CARD.encode(),
    **dict.fromkeys(("en/part-1.jsonl", "en/part-2.jsonl", "en/held-1.jsonl", "zh.jsonl"), GOOD),
}


def names(spec, **flags):
    return [path.name for path in locate(str(spec), arguments("unused", **flags))]


def test_a_folder_gives_its_training_files_in_natural_order(write, tmp_path):
    for name in ("train-10.jsonl", "train-2.csv", "test.jsonl", "state.json", ".hidden.jsonl", "~$a.xlsx", "cat.png"):
        write(GOOD, f"set/{name}")
    assert names(tmp_path / "set") == ["train-2.csv", "train-10.jsonl"]
    assert names(tmp_path / "**" / "t*.jsonl") == ["test.jsonl", "train-10.jsonl"]


def test_subsets_follow_the_card(write, tmp_path):
    for name, content in REPOSITORY.items():
        write(content, f"set/{name}")
    assert names(f"{tmp_path}/set:zh") == ["zh.jsonl"]
    assert (
        names(f"{tmp_path}/set:en/zh") == names(f"{tmp_path}/set:all") == ["part-1.jsonl", "part-2.jsonl", "zh.jsonl"]
    )
    for spec, cause in ("set", "several subsets"), ("set:fr", "no subset 'fr'"):
        with pytest.raises(UsageError, match=cause):
            names(tmp_path / spec)


@pytest.mark.parametrize(
    ("prefix", "flags", "variable"), [("ms::", {}, "1"), ("", {"use_hf": False}, "1"), ("", {}, "0")]
)
def test_modelscope_is_chosen_in_three_ways(write, tiny_model, monkeypatch, prefix, flags, variable):
    monkeypatch.setenv("USE_HF", variable)
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(UsageError, match=r"swift-lockstep\[modelscope\]"):
        names(f"{prefix}some/set", **flags)
    folders = {("some/set", "dataset"): Path(write(GOOD, "set/a.jsonl")).parent, ("some/lm", "model"): tiny_model}
    hub = SimpleNamespace(snapshot_download=lambda repo_id, repo_type, **_: str(folders[repo_id, repo_type]))
    monkeypatch.setitem(sys.modules, "modelscope", hub)
    assert names(f"{prefix}some/set", **flags) == ["a.jsonl"]
    assert find_model(SourceSettings(model=f"{prefix}some/lm", **flags)).folder == tiny_model


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if "/tree/" in path:
            body = json.dumps(
                [
                    {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                    for name, content in REPOSITORY.items()
                ]
            ).encode()
        elif path.startswith("/api/"):
            body = json.dumps(
                {"id": "some/set", "sha": "c" * 40, "siblings": [{"rfilename": n} for n in REPOSITORY]}
            ).encode()
        else:
            body = REPOSITORY[path.split("/", 6)[6]]
        self.send_response(200)
        for name, value in {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": "c" * 40,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


def test_only_the_hub_files_that_are_read_are_downloaded(tmp_path):
    script = (
        "from swift.llm.data.readers.sources import DataSource, ReaderSettings;"
        "print(next(DataSource.parse('some/set:en', ReaderSettings()).records()).text)"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, timeout=60)
        server.shutdown()
    assert done.stdout.strip() == GOOD, done.stderr.decode()
    assert [path.name for path in tmp_path.glob("**/snapshots/**/*.jsonl")] == ["part-1.jsonl"]
