"""Makes the next chunks in a child process, where tokenizing takes no time from the steps and a stall can be ended."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

from swift.config.errors import SwiftError
from swift.llm.data.readers.stalls import ReadingActivity
from swift.llm.data.stream.chunks import Chunk, ChunkReader
from swift.llm.data.stream.position import StreamPosition
from swift.llm.data.stream.screening import ChunkFindings
from swift.system.child_process import ChildProcess
from swift.system.plugins import run_plugins

CHUNKS_AHEAD = 2
_POLL_SECONDS = 0.1
_NEXT = "next"  # The child answers each of these with a chunk or an error.

_Reply = tuple[Chunk, ChunkFindings] | Exception


class ReadAhead:
    """`reader` is a pickled `ChunkReader`. An error waits in line behind the chunks that were made before it."""

    def __init__(self, reader: bytes, plugins: Sequence[str], stall_timeout: float) -> None:
        self._child = ChildProcess(f"{__name__}:serve", *plugins, env=os.environ)
        self._stall_timeout, self._activity = stall_timeout, ReadingActivity()
        self._orders, self._replies = SimpleQueue[object](), SimpleQueue[_Reply | None]()
        self._awaited = self._unwanted = 0
        self._orders.put(reader)
        # Threads do the talking, since a child that is stopped would block whoever sends to it.
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._send, self._receive)]
        for thread in self._threads:
            thread.start()

    def seek(self, position: StreamPosition) -> None:
        self._orders.put(position)
        self._unwanted, self._awaited = self._unwanted + self._awaited, CHUNKS_AHEAD
        for _ in range(CHUNKS_AHEAD):
            self._orders.put(_NEXT)

    def take(self, gives_up: Callable[[], bool]) -> tuple[Chunk, ChunkFindings] | None:
        """Returns the next chunk, which the caller must remove, or None if it `gives_up` first."""
        since, activity = time.monotonic(), self._activity
        while not gives_up():
            try:
                reply = self._replies.get(timeout=_POLL_SECONDS)
            except Empty:
                if activity != self._activity:
                    since, activity = time.monotonic(), self._activity
                if time.monotonic() - since > self._stall_timeout:
                    raise activity.stall(self._stall_timeout) from None
                continue
            if reply is None:
                raise SwiftError(
                    f"The process that reads {self._activity.file or 'the data'} ended with status "
                    f"{self._child.close(grace=5)}. If memory is short, lower --shuffle_buffer_size."
                )
            if self._unwanted:
                self._unwanted -= 1
                if not isinstance(reply, Exception):
                    reply[0].remove()
            elif isinstance(reply, Exception):
                raise reply
            else:
                self._orders.put(_NEXT)
                return reply
        return None

    def close(self) -> None:
        self._orders.put(None)
        self._child.close()
        for thread in self._threads:
            thread.join(5)
        self._child.connection.close()

    def _send(self) -> None:
        with suppress(OSError):
            for order in iter(self._orders.get, None):
                self._child.connection.send(order)

    def _receive(self) -> None:
        try:
            while True:
                if isinstance(message := self._child.connection.recv(), ReadingActivity):
                    self._activity = message
                else:
                    self._replies.put(message)
        except (EOFError, ConnectionError):
            self._replies.put(None)
        except Exception as error:  # A chunk is opened as it is unpickled.
            self._replies.put(SwiftError(f"The rows of {self._activity.file} cannot be opened: {error}"))


class _Link:
    """The child's end. A thread takes the orders and tells of the activity, whatever the main one is blocked in."""

    def __init__(self, connection: Connection) -> None:
        self.orders, self.activity = SimpleQueue[Any](), ReadingActivity()
        self._connection, self._sending = connection, threading.Lock()
        threading.Thread(target=self._attend, daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.send(message)

    def _attend(self) -> None:
        told = None
        with suppress(EOFError, OSError):
            while True:
                if self._connection.poll(_POLL_SECONDS):
                    self.orders.put(self._connection.recv())
                # Imports count as progress, since they take seconds before the first row is read.
                if (now := replace(self.activity, beats=self.activity.beats + len(sys.modules))) != told:
                    self.send(told := now)
        os.killpg(0, signal.SIGKILL)


def serve(connection: Connection, *plugins: str) -> None:
    link = _Link(connection)
    logging.getLogger("swift").addHandler(notices := BufferingHandler(capacity=2**30))
    run_plugins(plugins)
    reader: ChunkReader = replace(pickle.loads(link.orders.get()), activity=link.activity)
    chunks: Generator[tuple[Chunk, ChunkFindings], None, None] | None = None
    failure: Exception | None = None
    while True:
        if isinstance(order := link.orders.get(), StreamPosition):
            if chunks:
                chunks.close()
            chunks, failure = reader.chunks(order), None
            continue
        assert chunks is not None
        try:
            if not failure:
                chunk, findings = next(chunks)
                link.send((chunk, replace(findings, notices=tuple(note.getMessage() for note in notices.buffer))))
                notices.flush()
        except SwiftError as error:
            failure = error
        except Exception:
            failure = SwiftError(f"Reading {link.activity.file} failed:\n{traceback.format_exc()}")
        if failure:
            link.send(failure)
