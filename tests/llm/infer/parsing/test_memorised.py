"""A tiny model with a real family's template learns answers by heart, and gives them back through every door."""

import json

import pytest
import torch
from answers import deployed, read_lines
from families import call, family_tokenizer, tool
from jobs import Jobs
from tiny import tiny_causal_lm, write_rows
from toy_models import TEMPLATES, chat, toy_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from swift.cli.main import main

pytestmark = pytest.mark.slow

TOOLS = [tool("f", code="string", days="integer")]
REASONED = chat("Why?", {"content": "So <|box_start|>.", "reasoning_content": "Hm, well."})
CALLED = chat("Go.", {"reasoning_content": "Ask.", "tool_calls": [call("f", code="75", days=3)]}, tools=TOOLS)


def memorised(tmp_path_factory, tokenizer, rows, steps=100, **flags):
    folder = tmp_path_factory.mktemp("family")
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    model = tiny_causal_lm(**tokens, bos_token_id=None, initializer_range=0.02, max_position_embeddings=4096)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    jobs = Jobs(folder / "model", data := write_rows(folder / "rows.jsonl", rows), tmp_path_factory)
    usual = {"tuner_type": "full", "learning_rate": 0.01, "max_steps": steps, "max_tokens_per_micro_batch": 4096}
    return jobs.run(**usual | {"gradient_accumulation_steps": len(rows), "logging_steps": 100} | flags).checkpoint, data


def answers(checkpoint, data, *flags):
    out = data.with_name(f"out-{len(flags)}.jsonl")
    words = [f"--ckpt_dir={checkpoint}", f"--val_dataset={data}", f"--result_path={out}", "--max_new_tokens=150"]
    assert main(["infer", *words, "--use_cpu", *flags]) == 0
    return read_lines(out)


@torch.no_grad()
def in_plain_transformers(folder, messages):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=60)[0, inputs["input_ids"].shape[1] :])


@pytest.mark.full
@pytest.mark.parametrize("name", ["gptoss", "nemotron_3_nano", "glm4moe", "gemma4", "deepseek_r1_distill"])
def test_reasoning_text_and_calls_come_back_from_infer_and_from_the_server(tmp_path_factory, name):
    checkpoint, data = memorised(tmp_path_factory, family_tokenizer(name), [REASONED, CALLED], steps=200)
    in_think_tags = name not in ("gptoss", "gemma4")
    reasoned, called = answers(checkpoint, data, *["--separate_reasoning"] * in_think_tags)
    assert (reasoned["reasoning_content"], reasoned["response"]) == ("Hm, well.", "So <|box_start|>.")
    assert called["response"] == called["labels"]
    assert json.loads(called["messages"][-1]["tool_calls"][0]["function"]["arguments"]) == {"code": "75", "days": 3}

    with deployed(f"--model={checkpoint}", "--served_model_name=m", "--use_cpu", cwd=data.parent) as client:
        for row, content, reasoning in (REASONED, "So <|box_start|>.", "Hm, well."), (CALLED, None, "Ask."):
            request = {"model": "m", "messages": row["messages"][:1], "tools": row.get("tools"), "max_tokens": 150}
            request["extra_body"] = {"separate_reasoning": True} if in_think_tags else {}
            (whole,) = client.chat.completions.create(**request).choices
            assert (whole.message.content, whole.message.reasoning_content) == (content, reasoning)
            assert whole.finish_reason == ("stop" if content else "tool_calls")
            deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**request, stream=True)]
            assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning
            assert "".join(delta.content or "" for delta in deltas) == (content or "")
            for calls in (whole.message.tool_calls, deltas[-1].tool_calls) if content is None else ():
                assert json.loads(calls[0].function.arguments) == {"code": "75", "days": 3}
        usual = client.chat.completions.create(model="m", messages=REASONED["messages"][:1]).choices[0].message
        assert ("</think>" in usual.content) == in_think_tags != hasattr(usual, "reasoning_content")


def test_an_export_answers_in_plain_transformers_with_the_trainings_system_prompt_and_variables(tmp_path_factory):
    tokenizer = family_tokenizer("nemotron_3_nano", eos="<|endoftext|>")
    lora = {"tuner_type": "lora", "modules_to_save": ("embed_tokens", "lm_head"), "system": "Be {{ brief }}."}
    checkpoint, _ = memorised(tmp_path_factory, tokenizer, [chat("Why?", "So.")], steps=40, **lora)
    assert json.loads((checkpoint / "args.json").read_text())["trained_template_variables"] == {
        "enable_thinking": False
    }
    assert main(["export", f"--adapters={checkpoint}", "--merge_lora=true"]) == 0
    merged, question = checkpoint.with_name(f"{checkpoint.name}-merged"), chat("Why?")["messages"]

    assert in_plain_transformers(merged, question) == "So.<|im_end|>"
    prompt = AutoTokenizer.from_pretrained(merged).apply_chat_template(
        question, add_generation_prompt=True, tokenize=False
    )
    assert "Be {{ brief }}." in prompt
    assert prompt.endswith("<think></think>")
    for folder in (checkpoint, merged):
        stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
        assert tokenizer.convert_ids_to_tokens(stops) == ["<|endoftext|>", "<|im_end|>"]


def test_a_base_model_that_is_given_a_template_stops_or_is_warned_of(tmp_path_factory, tmp_path, capfd):
    (template := tmp_path / "chatml.jinja").write_text(TEMPLATES["chatml"])
    rows, flags = [chat("Why?", "So.")], {"chat_template": str(template)}
    checkpoint, _ = memorised(tmp_path_factory, toy_tokenizer(None), rows, steps=40, **flags)
    assert in_plain_transformers(checkpoint, chat("Why?")["messages"]) == "So.<|im_end|>"
    assert "may not learn to stop" not in "".join(capfd.readouterr())
    memorised(tmp_path_factory, toy_tokenizer(None), rows, steps=1, tuner_type="lora", **flags)
    assert "may not learn to stop" in "".join(capfd.readouterr())
