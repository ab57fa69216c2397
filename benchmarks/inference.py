"""Batch inference on SmolLM2-135M: against ms-swift with transformers, and against bare vLLM with vLLM.

    scripts/loopback-only .venv/bin/python benchmarks/inference.py [--peer VENV/bin/swift] [--vllm PREFIX/bin/vllm]

Each program reports its own time from the first row to the last. Tokens are counted alike, from the answers' text.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workload

from swift.llm.model.loading.source import find_model

OURS = Path(sys.executable).with_name("swift")
ROWS, NEW_TOKENS, CONTEXT = 96, 40, 256
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
FORMS = (
    "Explain {} to a child.",
    "In one word, is {} useful?",
    "Name one fact about {}.",
    "Write a title for a book on {}.",
)
TOPICS = ("rain", "bread", "chess", "the moon", "taxes", "bees", "glass", "sleep", "music", "rivers", "maps", "salt")
BARE_VLLM = """
import json, sys, time, vllm
if __name__ == "__main__":
    model, rows, results, options, sampling = sys.argv[1:]
    engine, chats = vllm.LLM(model, **json.loads(options)), [json.loads(line)["messages"] for line in open(rows)]
    engine.chat(chats[0][:1], vllm.SamplingParams(max_tokens=2))
    began = time.monotonic()
    outputs = engine.chat(chats, vllm.SamplingParams(**json.loads(sampling)))
    print(f"tokens in {time.monotonic() - began:.1f} s")
    with open(results, "w") as file:
        file.writelines(json.dumps({"response": one.outputs[0].text}) + "\\n" for one in outputs)
"""


def write_rows(path: Path) -> Path:
    with path.open("w") as file:
        for _, (care, form, topic) in zip(range(ROWS), itertools.product((1, 6), FORMS, TOPICS), strict=False):
            texts = {"system": " ".join(["Be helpful."] * care), "user": form.format(topic)}
            file.write(json.dumps({"messages": [{"role": role, "content": texts[role]} for role in texts]}) + "\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="ms-swift's command.")
    parser.add_argument("--vllm", type=Path, help="vLLM's command.")
    parser.add_argument("--sample", action="store_true", help="Sample as Qwen's models do, in place of greedy answers.")
    parser.add_argument(
        "--batches", type=int, nargs="+", default=(1, 32, ROWS), help="Of ms-swift, whose default is 1."
    )
    parser.add_argument("--repeats", type=int, default=1, help="Rounds of all runs, in turn.")
    options, source = parser.parse_args(), find_model(workload.SMOL_LM)
    tokenizer, sampling = source.tokenizer(), SAMPLING if options.sample else {"temperature": 0}
    with tempfile.TemporaryDirectory() as scratch:
        rows, results = write_rows(Path(scratch, "rows.jsonl")), Path(scratch, "results.jsonl")
        both = f"infer --model {source.folder} --val_dataset {rows} --result_path {results}"
        both += f" --max_new_tokens {NEW_TOKENS} --torch_dtype float32"
        both += "".join(f" --{name} {value}" for name, value in sampling.items())
        runs = {"swift-lockstep, transformers": [OURS, *both.split()]} if options.peer or not options.vllm else {}
        for batch in options.batches if options.peer else ():
            theirs = f"--model_type llama --template chatml --max_batch_size {batch}"
            runs[f"ms-swift, --max_batch_size {batch}"] = [options.peer, *both.split(), *theirs.split()]
        if options.vllm:
            settings = {
                "max_model_len": CONTEXT,
                "max_num_seqs": 256,
                "enforce_eager": True,
                "kv_cache_memory_bytes": 2**30,
            }
            ours = ["--infer_backend=vllm", f"--vllm_executable={options.vllm}", f"--max_model_len={CONTEXT}"]
            runs["swift-lockstep, vLLM"] = [OURS, *both.split(), *ours, f"--vllm_engine_kwargs={json.dumps(settings)}"]
            (script := Path(scratch, "bare.py")).write_text(BARE_VLLM)
            asked = settings | {"dtype": "float32"}, sampling | {"max_tokens": NEW_TOKENS}
            arguments = [source.folder, rows, results, *map(json.dumps, asked)]
            runs["vLLM's own LLM.chat"] = [options.vllm.with_name("python"), script, *arguments]

        variables = os.environ | {
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
        print("| Run | Tokens | Tokens a second | Whole command |\n|---|---|---|---|")
        for name, words in [*runs.items()] * options.repeats:
            began = time.monotonic()
            done = subprocess.run(
                list(map(str, words)), cwd=scratch, env=variables, capture_output=True, text=True, timeout=3600
            )
            if done.returncode:
                raise SystemExit((done.stdout + done.stderr)[-3000:])
            seconds = float(re.findall(r"(?:tokens in|'runtime':) ([\d.]+)", done.stdout + done.stderr)[-1])
            tokens = sum(len(tokenizer.encode(json.loads(line)["response"])) for line in results.open())
            print(f"| {name} | {tokens:,} | {tokens / seconds:,.0f} | {time.monotonic() - began:.0f} s |", flush=True)
            results.unlink()


if __name__ == "__main__":
    main()
