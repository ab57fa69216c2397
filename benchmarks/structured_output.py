"""The speed of `swift deploy` on SmolLM2-135M with a JSON schema, as a share of its speed without one.

    scripts/loopback-only .venv/bin/python benchmarks/structured_output.py [--vllm PREFIX/bin/vllm]

Free and constrained rounds take turns on one server. Every answer has the same number of tokens: the schema asks for
more than fit, and a free answer ignores its stop token. CPU time is that of the server and all of its children.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import workload

NEW_TOKENS = 48
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["cook", "pilot", "poet"]}},
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 10}
FREE = {"extra_body": {"ignore_eos": True}}
CONSTRAINED = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}}


def cpu_seconds(server: psutil.Process) -> float:
    return sum(sum(one.cpu_times()[:4]) for one in (server, *server.children(recursive=True)))


def one_round(client: openai.OpenAI, server: psutil.Process, clients: int, options: dict) -> tuple[float, float]:
    """Returns the tokens for a second of the clock, and for a second of CPU time."""

    def ask(number: int) -> int:
        messages = [{"role": "user", "content": f"List {number + 10} people with name, age and role, as JSON."}]
        reply = client.chat.completions.create(model="m", messages=messages, max_tokens=NEW_TOKENS, **options)
        return reply.usage.completion_tokens

    began, used = time.monotonic(), cpu_seconds(server)
    with ThreadPoolExecutor(clients) as threads:
        tokens = sum(threads.map(ask, range(clients)))
    assert tokens == clients * NEW_TOKENS
    return tokens / (time.monotonic() - began), tokens / (cpu_seconds(server) - used)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", help="vLLM's command.")
    parser.add_argument("--clients", type=int, nargs="+", default=(1, 16), help="Requests at once.")
    parser.add_argument("--repeats", type=int, default=5, help="Rounds of each kind, of which the median counts.")
    options = parser.parse_args()
    words = f"deploy --model {workload.SMOL_LM} --served_model_name m --port 0 --verbose false --max_model_len 256"
    words += " --torch_dtype float32"
    words += f" --infer_backend vllm --vllm_executable {options.vllm} --vllm_enforce_eager" if options.vllm else ""
    variables = os.environ | {"API_KEY": "key"}
    with psutil.Popen(
        [sys.executable, "-m", "swift", *words.split()], stdout=subprocess.PIPE, text=True, env=variables
    ) as server:
        try:
            url = next(found[1] for line in server.stdout if (found := re.search(r"ready +(\S+/v1)", line)))
            client = openai.OpenAI(base_url=url, api_key="key")
            one_round(client, server, 1, CONSTRAINED)
            print("| Requests at once | Free, tokens/s | With the schema | Share | Share by CPU time |")
            print("|---|---|---|---|---|")
            for clients in options.clients:
                rounds = [one_round(client, server, clients, kind) for kind in (FREE, CONSTRAINED) * options.repeats]
                free, held = ([*map(statistics.median, zip(*rounds[at::2], strict=True))] for at in (0, 1))
                shares = f"{held[0] / free[0]:.0%} | {held[1] / free[1]:.0%}"
                print(f"| {clients} | {free[0]:.1f} | {held[0]:.1f} | {shares} |", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
