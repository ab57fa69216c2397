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

from swift.llm.model.source import find_model

OURS = Path(sys.executable).with_name("swift")
ROWS, NEW_TOKENS, CONTEXT = 96, 40, 256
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
    model, rows, results, options, tokens = sys.argv[1:]
    engine, chats = vllm.LLM(model, **json.loads(options)), [json.loads(line)["messages"] for line in open(rows)]
    engine.chat(chats[0][:1], vllm.SamplingParams(max_tokens=2))
    began = time.monotonic()
    outputs = engine.chat(chats, vllm.SamplingParams(temperature=0, max_tokens=int(tokens)))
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
    options, source = parser.parse_args(), find_model(workload.SMOL_LM)
    tokenizer = source.tokenizer()
    with tempfile.TemporaryDirectory() as scratch:
        rows, results = write_rows(Path(scratch, "rows.jsonl")), Path(scratch, "results.jsonl")
        both = f"infer --model {source.folder} --val_dataset {rows} --result_path {results} --temperature 0"
        both += f" --max_new_tokens {NEW_TOKENS} --torch_dtype float32"
        runs = {"swift-lockstep, transformers": [OURS, *both.split()]} if options.peer or not options.vllm else {}
        for batch in (1, 32, ROWS) if options.peer else ():
            theirs = f"--model_type llama --template chatml --check_model false --max_batch_size {batch}"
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
            arguments = [source.folder, rows, results, json.dumps(settings | {"dtype": "float32"}), NEW_TOKENS]
            runs["vLLM's own LLM.chat"] = [options.vllm.with_name("python"), script, *arguments]

        variables = os.environ | {
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
        print("| Run | Tokens | Tokens a second | Whole command |\n|---|---|---|---|")
        for name, words in runs.items():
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
