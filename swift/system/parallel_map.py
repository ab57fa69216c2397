"""An ordered, bounded `map` over worker processes.

`multiprocessing` does not fit here. Forking is unsafe once Ray or the tokenizer has started threads, and spawning
imports the user's script again, which would start their job a second time. These workers are fresh interpreters that
import only what they are sent, and end when their connection closes, also if the parent is killed.
"""

import os
import pickle
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from itertools import chain, islice
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from swift.config.errors import SwiftError

Item = TypeVar("Item")
Result = TypeVar("Result")

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], processes: int
) -> Generator[tuple[Item, Result], None, None]:
    """Yields each item with its result, in order. Close the generator to end the workers early."""
    remaining = iter(items)
    first = list(islice(remaining, processes))
    if len(first) <= 1:
        yield from ((item, function(item)) for item in chain(first, remaining))
        return

    with ExitStack() as stack:
        workers = [stack.enter_context(closing(_Worker())) for _ in first]
        # Wrapped as bytes, so that no worker keeps us waiting while it imports what the function needs.
        pickled = pickle.dumps(function)
        for worker in workers:
            worker.send(pickled)
        busy = deque(zip(workers, first, strict=True))
        for worker, item in busy:
            worker.send(item)
        while busy:
            worker, item = busy.popleft()
            result = worker.receive()
            for following in islice(remaining, 1):
                worker.send(following)
                busy.append((worker, following))
            yield item, result


def serve(descriptor: int) -> None:
    """A worker's whole life."""
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        function = pickle.loads(connection.recv())
        while True:
            item = connection.recv()
            reply: tuple[object, Exception | None]
            try:
                reply = function(item), None
            except Exception as error:
                if not isinstance(error, SwiftError):
                    error.add_note(f"In a data worker:\n{traceback.format_exc()}")
                reply = None, error
            connection.send(reply)


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # One core each. Their own process group keeps Ctrl-C for the parent, which then ends them.
                env={**os.environ, "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"},
                process_group=0,
            )

    def send(self, value: object) -> None:
        try:
            self._connection.send(value)
        except ConnectionError:
            raise self._died() from None

    def receive(self) -> Any:
        try:
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _died(self) -> SwiftError:
        return SwiftError(
            f"A process that prepares data ended with status {self._process.wait()}. "
            "If memory is short, lower --dataset_num_proc; with 1, no process is started."
        )
