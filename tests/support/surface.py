"""Describes what users' programs can depend on. `python surface.py FILE` records that of the release on the path."""

import dataclasses
import inspect
import io
import json
import re
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path

from commands import Command

import swift
from swift.cli.main import COMMANDS, main


def python_names():
    modules = {name: import_module(name) for name in ("swift", "swift.llm", "swift.ray")}
    names = {name: getattr(module, "__all__", swift.__all__) for name, module in modules.items()}
    names |= {"swift.ray.base": ["RayHelper", "out_of_step"], "swift.cli.main": ["main"]}
    return {
        f"{module}.{name}": _describe(getattr(import_module(module), name))
        for module in names
        for name in names[module]
    }


def _describe(value):
    if not inspect.isclass(value):
        return _parameters(value)
    if hasattr(value, "idle_flags"):
        return {field.name: {"default": repr(field.default)} for field in dataclasses.fields(value)}
    methods = {name: one for name, one in vars(value).items() if name == "__init__" or not name.startswith("_")}
    described = {name: _parameters(getattr(value, name)) for name in methods if callable(getattr(value, name))}
    bases = {base.__name__: {} for base in value.__mro__}
    return described | {"bases": bases, "exit_code": getattr(value, "exit_code", None)}


def _parameters(function):
    return {
        name: {
            "position": None if parameter.kind is parameter.KEYWORD_ONLY else position,
            "default": "required" if parameter.default is parameter.empty else repr(parameter.default),
        }
        for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items())
    }


def flags():
    found = {}
    for command in COMMANDS:
        with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
            main([command, "--help"])
        found[command] = {name: {} for name in re.findall(r"(?:^  |, )(--\w+)", text.getvalue(), re.M)}
    return found


def training_files(model, data, folder):
    """Of a job that trains, validates and saves, and of inference and an export from its checkpoint."""
    settings = {"model": model, "dataset": data, "val_dataset": data, "max_steps": 2, "use_cpu": True}
    settings |= {"output_dir": folder / "run", "add_version": False}
    results = {"sft": swift.sft_main(swift.SftArguments(**settings))}
    results["dry_run"] = swift.sft_main(swift.SftArguments(**settings, dry_run=True))
    adapter = results["sft"]["last_model_checkpoint"]
    swift.export_main(swift.ExportArguments(adapters=adapter, merge_lora=True, output_dir=folder / "merged"))
    asked = {"adapters": adapter, "val_dataset": data, "max_new_tokens": 2, "metric": "acc"}
    results["infer"] = swift.infer_main(swift.InferArguments(**asked, result_path=folder / "answers.jsonl"))
    return {"returned": _keys(results), "files": _files(folder)}


def failure_files(folder):
    """Of a script whose second rank raises."""
    (folder / "fails.py").write_text("import os, time\nassert os.environ['RANK'] == '0'\ntime.sleep(60)\n")
    job = Command("run", "--nproc_per_node=2", "--use_cpu=true", "--output_dir=run", "fails.py", cwd=folder)
    code = job.finish()
    (run,) = {path.parent for path in folder.glob("run/**/failure.json")}
    return {"exit_code": code, "files": _files(run)}


def _files(folder):
    found = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        name, lines = re.sub(r"tfevents.*", "tfevents", str(path.relative_to(folder))), []
        if path.suffix in (".json", ".jsonl") and not re.search("config|tokenizer", path.name):
            lines = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
        found[name] = _keys(list(map(json.loads, lines)))
    return found


def _keys(value):
    if isinstance(value, list):
        return {key: inner for item in value for key, inner in _keys(item).items()}
    return {key: _keys(item) for key, item in value.items()} if isinstance(value, dict) else {}


def missing(released, current, path=""):
    """What `released` has that `current` lacks or has changed. Additions are welcome."""
    if not isinstance(released, dict):
        return [] if released == current else [f"{path} was {released}, and is {current}"]
    return [
        fault
        for key, value in released.items()
        for fault in (missing(value, current[key], f"{path}/{key}") if key in current else [f"{path}/{key} is gone"])
    ]


if __name__ == "__main__":
    from tiny import save_tiny_model, write_uneven_chats

    with tempfile.TemporaryDirectory() as name, redirect_stdout(sys.stderr):
        for part in ("training", "failure"):
            Path(name, part).mkdir()
        inputs = save_tiny_model(Path(name, "model")), write_uneven_chats(Path(name, "chats.jsonl"), rows=13)
        surface = {"python": python_names(), "flags": flags(), "failure": failure_files(Path(name, "failure"))}
        surface["training"] = training_files(*inputs, Path(name, "training"))
    Path(sys.argv[1]).write_text(json.dumps(surface, sort_keys=True, separators=(",", ":")) + "\n")
