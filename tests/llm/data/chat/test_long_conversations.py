"""Long conversations are stitched from short renderings, and give the rows that whole renderings do."""

import json
import random
from unittest import mock

import pytest
from families import call, family_tokenizer, tool
from toy_models import TEMPLATES, chat, toy_tokenizer

from swift.config.train import TrainArguments
from swift.llm.data.chat import spans
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.store.prepare import Preparation
from swift.llm.data.store.request import DataRequest
from swift.llm.tasks.sft import Sft

NUMBERED = "{% for m in messages %}{{ loop.index }}. {{ m.role }}:{{ m.content }}<|eot|>{% endfor %}"
NUMBERED += "{% if add_generation_prompt %}{{ messages | length + 1 }}. assistant:{% endif %}"


def tokenizer_of(name):
    if name == "numbered":
        return family_tokenizer(name, NUMBERED)
    return toy_tokenizer(name) if name in TEMPLATES else family_tokenizer(name.removeprefix("real "))


def varied(rounds, seed, with_tools):
    rng, messages = random.Random(seed), [{"role": "system", "content": "Be brief."}]
    for number in range(rounds):
        messages.append({"role": "user", "content": rng.choice(["ok", f"Question {number}"])})
        for _ in range(rng.choice([0, 0, 0, 2]) * with_tools):
            reasoning = rng.choice(["", "Ask."])
            messages.append({"role": "assistant", "reasoning_content": reasoning, "tool_calls": [call("f", n=number)]})
            messages.append({"role": "tool", "content": "ok", "name": "f"})
        reasoning = "Hm." * (rng.random() < 0.1)
        messages.append({"role": "assistant", "content": "ok", "reasoning_content": reasoning})
        messages[-1]["loss"] = rng.random() < 0.9
    return {"messages": messages, "tools": [tool("f", n="integer")] * with_tools}


def rows_of(tmp_path, row, tokenizer, max_length, **flags):
    (path := tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(chat('a', 'b'))}\n")
    args = TrainArguments(model="unused", dataset=(str(path),), dataset_num_proc=1, **flags)
    return [row.sequences for _, row in Preparation(DataRequest(args, Sft(), tokenizer, max_length, tmp_path)).rows()]


@pytest.mark.parametrize(
    "name",
    [
        *("chatml", "qwen3", "mistral", "numbered"),
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("gemma", "phi", "plain", "real qwen3", "real qwen2_5", "real gptoss", "real glm4moe", "gemma4")
        ),
    ],
)
@pytest.mark.parametrize(
    ("max_length", "flags"),
    [
        (10**6, {}),
        (10**6, {"loss_scale": "all"}),
        (300, {"truncation_strategy": "left"}),
        (1000, {"truncation_strategy": "right"}),
    ],
)
def test_stitching_changes_no_token(tmp_path, name, max_length, flags):
    row, tokenizer = varied(25, 1, with_tools=name not in TEMPLATES or name == "chatml"), tokenizer_of(name)
    stitched = rows_of(tmp_path, row, tokenizer, max_length, **flags)
    with (
        mock.patch.object(spans, "_SHORT_HISTORY", 10**6),
        mock.patch.object(spans._Labeler, "_rest_is_truncated", return_value=False),
    ):
        assert stitched == rows_of(tmp_path, row, tokenizer, max_length, **flags)


@pytest.mark.parametrize(
    ("name", "max_length", "strategy"),
    [
        ("chatml", 10**6, "delete"),
        ("chatml", 512, "left"),
        ("qwen3", 512, "delete"),
        ("qwen3", 512, "right"),
        ("qwen3", 256, "left"),
    ],
)
def test_ten_times_the_rounds_render_at_most_fifteen_times_the_messages(tmp_path, name, max_length, strategy):
    def rendered(rounds):
        with mock.patch.object(ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render) as render:
            row = chat(*["Hello there", "Hello"] * rounds)
            rows_of(tmp_path, row, toy_tokenizer(name), max_length, truncation_strategy=strategy)
        return sum(len(one.args[1].messages) for one in render.call_args_list)

    few, many = rendered(40), rendered(400)
    assert many <= (2 if max_length == 512 and strategy != "left" else 15) * few
