"""Real Ollama, with a home of its own. It contacts its makers, so only `slow` tests, which have no network, use it."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress

import httpx
import psutil
import pytest

from swift.system import processes


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on PATH; see docs/export.md")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Server:
    def __init__(self, words, port, route, log, env=None):
        with log.open("w") as output:
            self._process = subprocess.Popen(words, env=env, stdout=output, stderr=output)
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(httpx.TransportError):
                if self.client.get(route).is_success:
                    return
            time.sleep(0.1)
        self.close()
        raise AssertionError(log.read_text())

    def close(self):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._process.pid)
            processes.kill([*processes.descendants(process), process])
        self._process.wait()


class Ollama(Server):
    def __init__(self, home):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        port = free_port()
        self._env = os.environ | {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        self._env |= {"OLLAMA_MODELS": str(home / "models"), "OLLAMA_MAX_LOADED_MODELS": "1"}
        super().__init__(["ollama", "serve"], port, "/api/version", home / "ollama.log", self._env)

    def create(self, folder):
        words = ["ollama", "create", "tuned", "-f", folder / "Modelfile"]
        result = subprocess.run(words, env=self._env, capture_output=True, text=True, timeout=240)
        assert result.returncode == 0, result.stderr[-2000:]

    def chat(self, messages, limit=40, **more):
        options = {"num_predict": limit, "num_thread": 1}
        request = {"model": "tuned", "messages": messages, "stream": False, "options": options} | more
        return self.client.post("/api/chat", json=request).json()

    def prompt(self, messages, **more):
        answer = self.chat(messages, _debug_render_only=True, **more)
        assert "error" not in answer, answer
        return answer["_debug_info"]["rendered_template"]
