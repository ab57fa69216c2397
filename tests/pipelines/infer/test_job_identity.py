"""Which commands continue a result file. Release 74b5f19 wrote the files in fixtures/results-v1."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from swift import InferArguments, infer_main
from swift.config.errors import UsageError
from swift.config.flags import flag

FIXTURES = Path(__file__).parents[2] / "fixtures"
JOBS = {
    "plain": [],
    "flags": [
        *("--temperature=0.5", "--top_k=3", "--seed=7", "--stop_words=END", "--system=Be brief.", "--max_pixels=4096"),
        *("--quant_bits=4", "--bnb_4bit_quant_type=fp4", "--load_args=false"),
    ],
}


def inputs_in(folder):
    """Only the stand-in for vLLM can run this model, whose weights file is empty."""
    shutil.copytree(FIXTURES / "results-v1", folder)
    (model := folder / "model").mkdir()
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        shutil.copy(FIXTURES / "checkpoint-v1" / name, model)
    shutil.copy(folder / "config.json", model)
    (model / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return {"model": model, "val_dataset": folder / "rows.jsonl"}


@pytest.mark.parametrize("job", JOBS)
def test_a_result_file_of_the_release_is_continued(tmp_path, fake, capfd, job):
    words = [f"--{name}={value}" for name, value in inputs_in(tmp_path / "in").items()]
    whole = (path := tmp_path / "in" / f"{job}.jsonl").read_bytes()
    path.write_bytes(whole.splitlines(keepends=True)[0])
    infer_main([*words, *fake.flags, *JOBS[job], f"--result_path={path}"])
    assert "1 of 3 rows are answered already" in capfd.readouterr().out
    assert path.read_bytes() == whole


def test_a_new_flag_counts_by_its_declaration_and_only_off_its_default(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Newer(InferArguments):
        min_p: float = flag(0.0, "Changes the answers.", affects="answers")
        threads: int = flag(1, "Changes only the speed.", affects="nothing")

    flags = inputs_in(tmp_path / "in") | {"result_path": tmp_path / "in" / "plain.jsonl", "use_cpu": True}
    assert infer_main(Newer(**flags, threads=2))["rows"] == 3
    with pytest.raises(UsageError, match="differs in: --min_p"):
        infer_main(Newer(**flags, min_p=0.1))
