"""A script that reads named grammars as JSON and prints the first fault in them. It dies if it passes its limits."""

import json
import os
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

_STACK = 2**21  # An engine's threads have at least this much.
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*", re.DOTALL)


def first_fault(grammars: dict[str, str]) -> str:
    single_bytes = LLTokenizer("byte")
    for name, grammar in grammars.items():
        if error := LLMatcher.validate_grammar(grammar):
            cause = " ".join(_PLACE.sub("", error).split())[:300]
            return f"{name}: the schema is invalid or not supported: {cause.rstrip('.')}."
        if "<[" not in grammar:  # Token ids mean nothing in this vocabulary.
            matcher = LLMatcher(single_bytes, grammar, log_level=0)
            matcher.compute_bitmask()
            if matcher.is_error():
                return f"{name}: no answer can begin under this schema. It is too complex, or refers only to itself."
    return ""


def main(seconds: float, gibibytes: int) -> None:
    os.nice(5)  # The engines come first.
    resource.setrlimit(resource.RLIMIT_DATA, (gibibytes * 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # This counts CPU time, and its signal ends the process.
    threading.stack_size(_STACK)
    with ThreadPoolExecutor(1) as thread:
        sys.stdout.buffer.write(thread.submit(first_fault, json.load(sys.stdin)).result().encode())


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
