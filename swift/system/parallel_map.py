"""An ordered, bounded `map` over worker processes, which import only what they are sent."""

import os
import pickle
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from itertools import chain, islice
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from swift.config.errors import SwiftError
from swift.system.child_process import ChildProcess

Item = TypeVar("Item")
Result = TypeVar("Result")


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
        # The function travels as bytes, so that no worker keeps us waiting while it imports what the function needs.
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


def serve(connection: Connection) -> None:
    """Runs in a worker until its connection ends."""
    with suppress(EOFError, ConnectionError):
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


class _Worker(ChildProcess):
    def __init__(self) -> None:
        one_core = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
        super().__init__(f"{__name__}:serve", env=os.environ | one_core)

    def send(self, value: object) -> None:
        try:
            self.connection.send(value)
        except ConnectionError:
            raise self._died() from None

    def receive(self) -> Any:
        try:
            result, error = self.connection.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if error is not None:
            raise error
        return result

    def _died(self) -> SwiftError:
        return SwiftError(
            f"A process that prepares data ended with status {self.close(grace=5)}. "
            "If memory is short, lower --dataset_num_proc; with 1, no process is started."
        )
