"""Exports against real Ollama and real llama.cpp. The oracle is transformers, with PEFT."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from commands import SMOL_LM
from huggingface_hub import try_to_load_from_cache
from ollama_server import Ollama, Server, free_port, needs
from peft import PeftModel
from tiny import SIZES, save_tiny_model, tiny_causal_lm, write_rows
from toy_models import TEMPLATES, chat
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from swift import export_main
from swift.cli.main import main

AWKWARD = 'Say """hi""" to {{ .Prompt }} {% x %} `\\n`\u00a0\u200d\r\nPARAMETER stop "a"'
CHATS = [
    chat("Hello"),
    chat(" Héllo\n", system="Own. "),
    chat("a", "b\n", "c", "d", "e"),
    chat("a", "b", "c", system="S"),
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": 'A, "b": é'}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": PARAMETERS | more}}
    for name, more in (("weather", {"required": ["city"]}), ("time", {}))
]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo, \\", "days": [1, 2]}}}
RESULTS = [{"role": "tool", "content": text} for text in ("cold", "dark")]
FACTS = {"Ada (36) of Oslo": '{"name": "Ada", "age": 36}', 'Bo, "7"': '{"name": "Bo", "age": 7}'}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with closing(Ollama(tmp_path_factory.mktemp("ollama"))) as server:
        yield server


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), tiny_causal_lm("llama"))


def real(*programs):
    def mark(test):
        for one in (pytest.mark.slow, pytest.mark.full, *map(needs, programs)):
            test = one(test)
        return test

    return mark


def export(tmp_path, *words):
    """The folder is moved, as a user would move it to another machine."""
    folder = export_main([*map(str, words), f"--output_dir={tmp_path / 'export'}"])
    return folder.rename(tmp_path / "moved")


def with_template(llama, tmp_path, template, *words):
    (tmp_path / "template.jinja").write_text(template)
    return export(tmp_path, "--model", llama, "--to_ollama", "--chat_template", tmp_path / "template.jinja", *words)


def rendered(folder, messages, **more):
    """Ollama adds BOS as a token, after it has rendered the template."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **more)
    assert text.startswith("<s>") == json.loads((folder / "tokenizer_config.json").read_text())["add_bos_token"]
    return text.removeprefix("<s>")


@real("ollama")
@pytest.mark.parametrize("family", TEMPLATES)
def test_ollama_prompts_as_the_chat_template_does(ollama, llama, tmp_path, family):
    system = {"chatml": None, "phi": 'A "quoted" {{ word }}\n\tand a line.'}.get(family, AWKWARD)
    ollama.create(
        folder := with_template(llama, tmp_path, TEMPLATES[family], *(["--system", system] if system else []))
    )
    for row in CHATS[::2] if family in ("gemma", "mistral") else CHATS:
        assert ollama.prompt(row["messages"]) == rendered(folder, row["messages"])


@real("ollama")
def test_tools_calls_and_results_are_written_as_in_training(ollama, llama, tmp_path):
    ollama.create(folder := with_template(llama, tmp_path, TEMPLATES["chatml"], "--system=Be brief."))
    for answer in {"content": "", "tool_calls": [CALL, CALL]}, {"content": "Wait.", "tool_calls": [CALL]}:
        messages = [*chat("Oslo?", answer)["messages"], *RESULTS]
        assert ollama.prompt(messages, tools=TOOLS) == rendered(folder, messages, tools=TOOLS)


@real("ollama")
def test_a_request_turns_reasoning_off(ollama, llama, tmp_path):
    template = TEMPLATES["switch"].replace("not enable_thinking", "enable_thinking is false")
    ollama.create(folder := with_template(llama, tmp_path, template))
    messages = CHATS[2]["messages"]
    assert ollama.prompt(messages) == rendered(folder, messages)
    assert ollama.prompt(messages, think=False) == rendered(folder, messages, enable_thinking=False)
    assert ollama.chat(messages, limit=5)["message"]["thinking"]


@real("ollama")
def test_raw_text_gets_no_markup(ollama, llama, tmp_path):
    ollama.create(export(tmp_path, "--model", llama, "--to_ollama", "--use_chat_template=false", "--system=S: "))
    assert ollama.prompt(chat("a", "b", "c")["messages"]) == "S: ab</s>c"


def memorise(train, tmp_path, kind, **flags):
    """A tiny model with a real tokenizer, which llama.cpp knows, and a RoPE base that is not the default."""
    if not isinstance(try_to_load_from_cache(SMOL_LM, "tokenizer.json"), str):
        pytest.skip(f"needs {SMOL_LM} in the cache")
    tokenizer = AutoTokenizer.from_pretrained(SMOL_LM)
    sizes = SIZES | {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "initializer_range": 0.05}
    config = AutoConfig.for_model(kind, **sizes, vocab_size=len(tokenizer), tie_word_embeddings=True, rope_theta=50.0)
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    rows = write_rows(tmp_path / "rows.jsonl", [chat(*pair) for pair in FACTS.items()])
    steps = {"max_steps": 40, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    checkpoint = train(model=base, dataset=rows, system='Give "JSON".', **steps, **flags)
    if (checkpoint / "adapter_config.json").exists():
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), checkpoint)
    else:
        model = AutoModelForCausalLM.from_pretrained(checkpoint)
    answers = {}
    for question in FACTS:
        messages = chat(question, system='Give "JSON".')["messages"]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        answer = model.generate(input_ids=prompt, do_sample=False, max_new_tokens=40)[0, prompt.shape[1] :]
        answers[question] = tokenizer.decode(answer, skip_special_tokens=True), prompt.shape[1]
    assert {question: text for question, (text, _) in answers.items()} == FACTS
    return checkpoint, answers


def assert_answers(ollama, answers):
    for question, expected in answers.items():
        answer = ollama.chat(chat(question)["messages"])
        assert (answer["message"]["content"], answer["prompt_eval_count"], answer["done_reason"]) == (*expected, "stop")


@real("ollama")
@pytest.mark.parametrize(("kind", "tuner", "rate"), [("llama", "lora", 5e-3), ("qwen2", "full", 2e-3)])
def test_ollama_gives_the_checkpoints_greedy_answers(ollama, train, tmp_path, kind, tuner, rate):
    checkpoint, answers = memorise(train, tmp_path, kind, tuner_type=tuner, learning_rate=rate)
    ollama.create(export(tmp_path, "--ckpt_dir", checkpoint, "--to_ollama"))
    assert_answers(ollama, answers)


@real("ollama", "convert_hf_to_gguf.py", "llama-quantize", "llama-server")
def test_a_quantized_gguf_file_gives_the_answers_in_ollama_and_llama_cpp(ollama, train, tmp_path):
    pytest.importorskip("gguf")
    checkpoint, answers = memorise(train, tmp_path, "qwen3", learning_rate=5e-3)
    folder = export(tmp_path, "--adapters", checkpoint, "--to_ollama", "--to_gguf", "--gguf_type=Q4_K_M")
    assert {path.name for path in folder.iterdir()} == {"Modelfile", "model-q4_k_m.gguf", "args.json"}
    ollama.create(folder)
    assert_answers(ollama, answers)
    words = ["llama-server", "-m", folder / "model-q4_k_m.gguf", "--port", str(port := free_port()), "-t", "1"]
    with closing(Server(words, port, "/health", tmp_path / "server.log")) as server:
        for question, expected in answers.items():
            answer = server.client.post("/v1/chat/completions", json=chat(question) | {"temperature": 0}).json()
            assert (answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]) == expected


@real("ollama", "llama-server")
@pytest.mark.parametrize("family", ["chatml", "gemma"])
def test_llama_cpp_runs_the_exported_chat_template(ollama, llama, tmp_path, family):
    """Ollama's import of the tiny model serves as the GGUF file. llama.cpp's Jinja has no `loop.cycle`."""
    template = TEMPLATES[family].replace("loop.cycle('user', 'assistant')", "['user', 'assistant'][loop.index0 % 2]")
    ollama.create(folder := with_template(llama, tmp_path, template, "--system", AWKWARD))
    weights = ollama.client.post("/api/show", json={"model": "tuned"}).json()["modelfile"].split("\nFROM ")[1]
    words = ["llama-server", "-m", weights.splitlines()[0], "--chat-template-file", folder / "chat_template.jinja"]
    called = [*chat("Oslo?", {"content": "Wait.", "tool_calls": [CALL, CALL]})["messages"], *RESULTS]
    with closing(Server([*words, "--port", str(port := free_port())], port, "/health", tmp_path / "log")) as server:
        for request in (*CHATS, {"messages": called, "tools": TOOLS}):
            answer = server.client.post("/apply-template", json=request).json()
            assert answer == {"prompt": rendered(folder, **request)}


@real("convert_hf_to_gguf.py")
def test_a_tokenizer_that_llama_cpp_lacks_is_refused_before_the_merge(adapter, tmp_path, capfd, monkeypatch):
    pytest.importorskip("gguf")
    monkeypatch.delattr("swift.llm.model.adapters.merge.Merger.write")
    assert main(["export", f"--adapters={adapter}", "--to_gguf", f"--output_dir={tmp_path / 'out'}"]) == 2
    assert "pre-tokenizer was not recognized" in capfd.readouterr().err
    assert [*tmp_path.iterdir()] == []


@pytest.mark.parametrize(
    ("words", "texts"),
    [
        ("--to_ollama", ["no importer for Qwen3ForCausalLM", "git clone"]),
        ("--to_gguf --gguf_type q4_k_m", ["git clone", "conda install"]),
    ],
)
def test_missing_tools_are_named_before_any_work(tiny_model, tmp_path, monkeypatch, capfd, words, texts):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["export", f"--model={tiny_model}", f"--output_dir={tmp_path / 'out'}", *words.split()]) == 2
    error = capfd.readouterr().err
    assert ([text in error for text in texts], [*tmp_path.iterdir()]) == ([True, True], [])


def test_the_config_states_rope_for_older_readers_and_means_the_same_to_transformers(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    base = save_tiny_model(tmp_path / "base", tiny_causal_lm("llama", rope_parameters=dict(rope)))
    folder = export(tmp_path, "--model", base, "--to_ollama", "--temperature=0.5")
    shutil.rmtree(base)
    config = json.loads((folder / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["type"]) == (50.0, "linear")
    assert rope.items() <= AutoModelForCausalLM.from_pretrained(folder).config.rope_parameters.items()
    assert "temperature 0.5\n" in (folder / "Modelfile").read_text()
