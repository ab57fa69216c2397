"""Reads a stream's chunks without training, and serves a data set as Hugging Face does."""

import hashlib
import json
import re
import tempfile
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rows import TOKENIZER

from swift.config.train import TrainArguments
from swift.llm.data.settings import DataSettings, StreamSettings
from swift.llm.data.store.request import DataRequest
from swift.llm.data.stream.position import SourcePosition, StreamPosition
from swift.llm.tasks.sft import Sft
from swift.llm.train.planning.streaming import chunk_reader

IN_ORDER = {"dataset_shuffle": False, "train_dataloader_shuffle": False}


class Stream:
    def __init__(self, scratch, *dataset, per_step=4, max_length=512, batch=1, **flags):
        args = TrainArguments(model="toy", dataset=dataset, streaming=True, max_steps=10**9, **flags)
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        request = DataRequest(args.settings(DataSettings), Sft(), TOKENIZER, max_length, self.folder)
        self.reader = chunk_reader(request, args.settings(StreamSettings, rows_per_step=per_step), processes=1)
        self.start = StreamPosition(step=1, sources=(SourcePosition(),) * len(dataset), batch=batch)
        self.findings = []

    def epoch(self, start=None):
        """The chunks from `start` to the end of its epoch. The position goes through JSON, as in a checkpoint."""
        start = StreamPosition.from_json(json.loads(json.dumps((start or self.start).to_json())))
        with closing(self.reader.chunks(start)) as chunks:
            for chunk, findings in chunks:
                self.findings += findings.rows
                yield chunk
                if chunk.ends_epoch:
                    return

    def sources(self, start=None):
        return [source for step in steps_of(self.epoch(start)) for source in step]


def steps_of(chunks):
    """The `file:line` of each row of each step."""
    return [
        [Path(chunk.store.source(row)).name for row in chunk.order.rows_of(step)]
        for chunk in chunks
        for step in chunk.steps
    ]


class DatasetHub(ThreadingHTTPServer):
    """Has the data set `some/set`. `fault(name, start)` may return a status, "cut" or "hang" for a read."""

    daemon_threads = True

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.files, self.sends_parts = f"http://127.0.0.1:{self.server_port}", files, True
        self.fault, self.sent, self.released = lambda name, start: None, 0, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = self.path.partition("?")[0], self.server
        if "/tree/" in path:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in hub.files.items()]
            return self._send(200, json.dumps(listed).encode())
        if path.startswith("/api/"):
            about = {"id": "some/set", "sha": "c" * 40, "siblings": [{"rfilename": name} for name in hub.files]}
            return self._send(200, json.dumps(about).encode())
        data = hub.files[name := path.split("/", 6)[6]]
        if not (hub.sends_parts and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")))):
            return self._send(200, data)
        start, last = map(int, asked.groups())
        part, fault = data[start : last + 1], hub.fault(name, start)
        if fault == "hang":
            return hub.released.wait(120)
        if isinstance(fault, int):
            return self._send(fault, b"")
        hub.sent += len(part)
        return self._send(206, part, fault == "cut", f"bytes {start}-{start + len(part) - 1}/{len(data)}")

    do_HEAD = do_GET

    def _send(self, status, body, is_cut=False, content_range=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": "c" * 40}
        for name, value in (headers | ({"Content-Range": content_range} if content_range else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // (1 + is_cut)] * (self.command == "GET"))

    def log_message(self, *_):
        pass
