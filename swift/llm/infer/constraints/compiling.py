"""Compiles each grammar once in a process of its own, so that an engine gets none that would exhaust or crash it."""

import asyncio
import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path

from swift.llm.infer.messages import RequestError

_COMPILER = Path(__file__).with_name("compiler_process.py")
_CPU_SECONDS, _GIBIBYTES = 2.0, 1
_CPU_SECONDS_IN_ALL = 8.0  # vLLM compiles a grammar again for each answer, and meanwhile serves no other request.
_TIMEOUT = 60.0
_AT_ONCE = 4
_MOST_REMEMBERED = 4096


class GrammarChecker:
    def __init__(self) -> None:
        self._faults: dict[tuple[bytes, float], str] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def check(self, grammars: Mapping[str, str], answers: int = 1) -> None:
        """Raises a RequestError for the first grammar that cannot be used, under its name in `grammars`."""
        sent, seconds = json.dumps(grammars).encode(), min(_CPU_SECONDS, _CPU_SECONDS_IN_ALL / answers)
        key = hashlib.sha256(sent).digest(), seconds
        if key not in self._faults:
            async with self._slots:
                if key not in self._faults:
                    self._faults[key] = await _fault_in(sent, seconds)
                if len(self._faults) > _MOST_REMEMBERED:
                    del self._faults[next(iter(self._faults))]
        if fault := self._faults.get(key):
            raise RequestError(fault, code="invalid_json_schema")


async def _fault_in(grammars: bytes, seconds: float) -> str:
    words, pipe = [sys.executable, "-P", str(_COMPILER), str(seconds), str(_GIBIBYTES)], asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(*words, stdin=pipe, stdout=pipe, stderr=pipe)
    try:
        fault, errors = await asyncio.wait_for(child.communicate(grammars), _TIMEOUT)
    except TimeoutError:
        raise RequestError(f"the schema was not compiled in {_TIMEOUT:g} s, since the machine is busy.", 503) from None
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    if child.returncode == 1:
        raise RequestError(f"the schema's compiler has failed: {errors.decode(errors='replace')[-200:].strip()}", 500)
    if child.returncode:
        limits = f"{seconds:.2g} s of CPU time and {_GIBIBYTES} GiB of memory"
        return f"the schema of response_format or of a tool is too complex: it must compile within {limits}."
    return fault.decode()
