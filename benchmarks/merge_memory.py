"""Host memory while `swift export --merge_lora` merges a model of about 1 GB, in shards of 200 MB.

    .venv/bin/python benchmarks/merge_memory.py

It is the command's peak RSS, less that of the same command on a tiny model.
"""

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SWIFT = Path(sys.executable).with_name("swift")


def save(folder: Path, width: int) -> None:
    import peft
    import torch
    import transformers
    import workload

    from swift.llm.model.loading.source import find_model

    tokenizer = find_model(workload.SMOL_LM).tokenizer()
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "head_dim": width // 8, "num_hidden_layers": 28}
    config = transformers.Qwen3Config(**sizes, vocab_size=len(tokenizer), num_attention_heads=8, num_key_value_heads=8)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "base", max_shard_size="200MB")
    tokenizer.save_pretrained(folder / "base")
    peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).save_pretrained(folder / "adapter")


def measure(width: int) -> tuple[int, int]:
    """The bytes of the model, and the peak."""
    with tempfile.TemporaryDirectory() as scratch:
        with ProcessPoolExecutor(1) as pool:  # A child's peak starts at its parent's, so this process stays small.
            pool.submit(save, Path(scratch), width).result()
        words = [SWIFT, "export", f"--model={scratch}/base", f"--adapters={scratch}/adapter", "--merge_lora"]
        _, status, usage = os.wait4(os.posix_spawn(SWIFT, words, os.environ), 0)
        if status:
            raise SystemExit("The export failed.")
        return sum(path.stat().st_size for path in Path(scratch, "base").glob("*.safetensors")), usage.ru_maxrss * 1024


if __name__ == "__main__":
    (_, floor), (size, peak) = measure(16), measure(1024)
    print(f"{size / 1e6:,.0f} MB: peak {(peak - floor) / 1e6:,.0f} MB above the {floor / 1e6:,.0f} MB of a tiny model")
