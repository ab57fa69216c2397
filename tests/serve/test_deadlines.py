"""Clients that stall lose their connections, and slow healthy ones keep theirs."""

import asyncio
import json
import socket
from contextlib import suppress

import openai
import pytest
from aiohttp import web
from answers import deployed
from toy_models import chat

from swift.serve import listening
from swift.serve.listening import listen

TIMEOUT = 0.3
LARGE = 2**20


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode()


class EngineServer:
    def __init__(self):
        self.stream_ended, self.streamed = asyncio.Event(), 0
        self.app = web.Application()
        self.app.add_routes([web.get("/stream", self.stream), web.route("*", "/{name:.*}", self.whole)])

    async def whole(self, request):
        await listening.read_body(request)
        await asyncio.sleep(2 * TIMEOUT * (request.path == "/slow"))
        return web.Response(body=b"x" * LARGE * (request.path == "/large") + b"done")

    async def stream(self, request):
        await (response := web.StreamResponse()).prepare(request)
        try:
            while True:
                await response.write(b"x" * 4096)
                self.streamed += 4096
        finally:
            self.stream_ended.set()

    async def connect(self, sent):
        client = socket.create_connection(self.address)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        reader, writer = await asyncio.open_connection(sock=client, limit=2**12)
        writer.write(sent)
        self.writers.append(writer)
        return reader, writer

    async def run(self, scene):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address, self.writers, ready = listener.getsockname(), [], asyncio.Event()
            serving = asyncio.create_task(listen(self.app, listener, lambda _: ready.set()))
            try:
                await ready.wait()
                await asyncio.wait_for(scene(self), 20)
            finally:
                for writer in self.writers:
                    writer.transport.abort()
                serving.cancel()
                await asyncio.wait([serving])


@pytest.fixture
def play(monkeypatch):
    monkeypatch.setattr(listening, "STALL_TIMEOUT", TIMEOUT)
    monkeypatch.setattr(listening, "BODY_TIMEOUT", TIMEOUT)
    return lambda scene: asyncio.run(EngineServer().run(scene))


async def rest(reader):
    received = b""
    with suppress(ConnectionError):
        while chunk := await reader.read(2**16):
            received += chunk
    return received


async def trickle(writer):
    while not writer.is_closing():
        writer.write(b"a")
        await asyncio.sleep(TIMEOUT / 10)


def test_unfinished_requests_are_closed_while_others_are_served(play):
    async def scene(server):
        half = b"GET / HTTP/1.1\r\nHost: "
        stalled = [await server.connect(sent) for sent in (b"", half, half, get("/") + half)]
        body = await server.connect(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n\r\n")
        trickling = [asyncio.create_task(trickle(writer)) for _, writer in (stalled[2], body)]
        assert b"200 OK" in await (await server.connect(get("/")))[0].readuntil(b"done")
        assert [(await rest(reader))[-4:] for reader, _ in stalled] == [b"", b"", b"", b"done"]
        assert b"408" in await body[0].readline()
        for task in trickling:
            task.cancel()

    play(scene)


def test_a_client_that_reads_nothing_loses_its_reply(play):
    async def scene(server):
        closing = get("/large").replace(b"Host", b"Connection: close\r\nHost")
        wholes = [(await server.connect(sent))[0] for sent in (get("/large"), closing)]
        await asyncio.sleep(TIMEOUT / 2)
        await server.connect(get("/stream"))
        await server.stream_ended.wait()
        assert server.streamed < LARGE
        assert [len(await rest(reader)) < LARGE for reader in wholes] == [True, True]

    play(scene)


def test_slow_answers_slow_readers_and_keep_alive_meet_no_deadline(play):
    async def scene(server):
        reader, writer = await server.connect(get("/slow"))
        assert b"200 OK" in await reader.readuntil(b"done")
        writer.write(get("/large"))
        await reader.readuntil(b"\r\n\r\n")
        for _ in range(16):
            await reader.readexactly(LARGE // 16)
            await asyncio.sleep(TIMEOUT / 8)
        assert await reader.readexactly(4) == b"done"

    play(scene)


@pytest.mark.slow
@pytest.mark.full
def test_an_unread_stream_gives_up_its_place_in_the_engine(tiny_model, fake, tmp_path):
    flags = [f"--model={tiny_model}", "--vllm_max_num_seqs=1", "--max_queue=0", *fake.flags]
    with deployed(*flags, cwd=tmp_path) as client:
        address, body = (client.base_url.host, client.base_url.port), json.dumps(chat("[slow]") | {"stream": True})
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer a-key\r\n"
        with socket.create_connection(address, 60) as unread, socket.create_connection(address, 60) as unfinished:
            unread.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            unfinished.sendall(head.encode())
            assert unread.recv(12) == b"HTTP/1.1 200"
            with pytest.raises(openai.RateLimitError):
                client.chat.completions.create(model="", **chat("[a]"))
            client.command.wait_for((fake.notes / "cancelled").exists, 90)
            assert unfinished.recv(1) == b""
            assert client.chat.completions.create(model="", **chat("[a]")).choices[0].message.content == "a"
