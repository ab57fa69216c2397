"""Token weights and a plug-in's loss train as a plain loop does, on any layout."""

import json
import re
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from commands import ROOT, swift
from jobs import ENGINES, LEARNING_RATE, ROWS_PER_STEP, STEPS, assert_same_curves, cells
from oracle import labelled_rows, with_lora
from preferences import write_preferences
from tiny import write_rows
from toy_models import chat
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from swift.config.errors import UsageError
from swift.llm.model.kernels import head

EXAMPLE = ROOT / "examples/plugins/loss.py"
LOSS = """
    import torch
    from swift.loss import BaseLoss, loss_map
    class Mine(BaseLoss):
        def {}:
            {}
    loss_map["mine"] = Mine
"""
CALL = "__call__(self, tokens)"


def cross_entropy(logits, targets, **options):
    return F.cross_entropy(logits, targets, reduction="none", **options)


BY_HAND = {
    "cross_entropy": cross_entropy,
    "dft": lambda *pair: (losses := cross_entropy(*pair)) * (-losses).exp().detach(),
    "focal": lambda *pair: (losses := cross_entropy(*pair)) * (1 - (-losses).exp()) ** 2,
    "smoothed": lambda logits, targets: (
        cross_entropy(logits, targets, label_smoothing=0.1) + 1e-4 * logits.logsumexp(-1) ** 2
    ),
}


@pytest.fixture(scope="module")
def data(uneven_chats, tmp_path_factory):
    """Some rows have no weights, and all open with a system prompt that is long enough to be shared."""
    rows = list(map(json.loads, uneven_chats.read_text().splitlines()[:12]))
    for number, row in enumerate(rows):
        for turn, answer in enumerate(row["messages"][1::2] if number % 3 else ()):
            answer["loss_scale"] = (0.5, 2, 3.25)[(number + turn) % 3]
        row["messages"].insert(0, {"role": "system", "content": "fade " * 8})
    return write_rows(tmp_path_factory.mktemp("weights") / "rows.jsonl", rows)


@cache
def plain_loop(folder, data, tuner, loss):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model = with_lora(model) if tuner == "lora" else model
    chats = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    rows = list(zip(labelled_rows(AutoTokenizer.from_pretrained(folder), data), chats, strict=True))

    def mean_loss(taken):
        losses = []
        for row, messages in taken:
            logits, labels = model(torch.tensor([row["input_ids"]])).logits[0, :-1], torch.tensor(row["labels"][1:])
            is_trained = labels != -100
            answer = (is_trained & ~is_trained.roll(1).index_fill(0, torch.tensor(0), False)).cumsum(0) - 1
            weights = torch.tensor([message.get("loss_scale", 1.0) for message in messages[2::2]])[answer[is_trained]]
            losses.append(BY_HAND[loss](logits[is_trained], labels[is_trained]) * weights)
        return torch.cat(losses).mean()

    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0)
    scheduler, lines = get_scheduler("cosine", optimizer, 0, STEPS), []
    for step in range(STEPS):
        (mean := mean_loss((rows * STEPS)[step * ROWS_PER_STEP : (step + 1) * ROWS_PER_STEP])).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        lines.append({"loss": mean.item(), "grad_norm": norm.item()})
    return lines, mean_loss(rows).item()


def assert_trains_as_the_plain_loop(jobs, tiny_model, data, tuner, loss, **flags):
    flags |= {"enable_dft_loss": True} if loss == "dft" else {"loss_type": loss, "external_plugins": EXAMPLE}
    run = jobs.run(dataset=data, val_dataset=data, tuner_type=tuner, weight_decay=0, **flags)
    lines, at_the_end = plain_loop(tiny_model, data, tuner, loss)
    assert_same_curves(run, lines)
    assert loss == "dft" or run.column("eval_loss") == pytest.approx([at_the_end], abs=1e-4)


LAYOUTS = {
    "chunks": {},
    "whole_logits": {"use_logits_to_keep": False},
    "padded": {"padding_free": False},
    "unshared": {"share_prefixes": False, "max_tokens_per_micro_batch": 4000},
}


@pytest.mark.parametrize(("loss", "layout"), cells(BY_HAND, LAYOUTS, quick=[("smoothed", "chunks")]))
def test_in_one_process(one_process, tiny_model, data, loss, layout, monkeypatch, capsys):
    monkeypatch.setitem(head._LOGITS_PER_CHUNK, "cpu", 2**15)
    assert_trains_as_the_plain_loop(one_process, tiny_model, data, "full", loss, **LAYOUTS[layout])
    assert "no longer fused" not in "".join(capsys.readouterr())


@pytest.mark.full
def test_packing_keeps_the_weights(one_process, tiny_model, data):
    run = one_process.run(dataset=data, val_dataset=data, packing=True, max_steps=1, gradient_accumulation_steps=12)
    whole = one_process.run(dataset=data, max_steps=1, gradient_accumulation_steps=12)
    assert run.column("loss") == pytest.approx(whole.column("loss"), abs=1e-5)


@pytest.mark.full
def test_weights_stay_with_their_tokens_when_images_grow(alone, vlm, tmp_path):
    def loss(*weights):
        (row,) = [json.loads(line) for line in vlm("qwen3_vl")["dataset"].read_text().splitlines()[8:9]]
        for answer, weight in zip(row["messages"][2::2], weights, strict=True):
            answer["loss_scale"] = weight
        path = write_rows(tmp_path / "row.jsonl", [row])
        return alone.run(dataset=path, max_steps=1, gradient_accumulation_steps=1).column("loss")[0]

    # The two answers have 3 and 4 tokens.
    assert loss(2, 0.5) == pytest.approx((2 * 3 * loss(1, 0) + 0.5 * 4 * loss(0, 1)) / 7, abs=1e-5)


@pytest.mark.full
def test_a_loss_may_return_a_sum_unless_tokens_have_weights(one_process, reference_runs, data, plugin):
    flags = {"loss_type": "mine", "external_plugins": plugin(LOSS.format(CALL, "return -tokens.logprobs.sum()"))}
    assert one_process.run(**flags).column("loss") == pytest.approx(reference_runs["lora"].column("loss"), abs=1e-5)
    with pytest.raises(UsageError, match=r"\.py:4\) returns a sum, to which the rows' token weights cannot be applied"):
        one_process.run(dataset=data, **flags)


@pytest.mark.parametrize(
    ("method", "body", "message"),
    [
        (CALL, "return -tokens.logprobs.mean()", r"\.py:4\) takes a mean"),
        ("__call__(self, outputs, labels, *, num_items_in_batch=None)", "pass", r"\.py:4\) takes other arguments"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                (CALL, "return -tokens.logprobs / len(tokens.targets)", r"\.py:4\) takes a mean"),
                (CALL, "return -tokens.logprobs[None]", r"\.py:4\) returns the shape \(1, 8\) for 8 tokens"),
                (CALL, "return -tokens.logprobs.detach()", r"\.py:4\) returns a tensor without a gradient"),
                (CALL, "return torch.ones(len(tokens.targets), requires_grad=True)", "does not depend on the model"),
                (CALL, "return -tokens.logprobs.sum().item()", r"\.py:4\) returns float"),
                (CALL, "return tokens.logits.sum(-1)", r"`needs_logits = True` \(.*\.py:5\)"),
                (CALL, "return -tokens.logprobs + 1 // (len(tokens.targets) < 9)", r"ZeroDivisionError.*\.py:5\)"),
                ("__init__(self, args, trainer)", "pass", r"\.py:4\) takes other arguments"),
            ]
        ),
    ],
)
def test_a_faulty_loss_is_named_by_its_line(one_process, plugin, method, body, message):
    with pytest.raises(UsageError, match=message):
        one_process.run(loss_type="mine", external_plugins=plugin(LOSS.format(method, body)))


@pytest.mark.full
def test_a_task_that_cannot_weigh_tokens_says_so(one_process, tmp_path):
    pair = chat("Q", {"content": "A", "loss_scale": 2}) | {"rejected_response": "B"}
    with pytest.raises(UsageError, match=r"pair.jsonl:1: a message has the weight 2, and only sft and pt"):
        one_process.run(rlhf_type="dpo", dataset=write_rows(tmp_path / "pair.jsonl", [pair]))
    flags = {"rlhf_type": "dpo", "dataset": write_preferences(tmp_path / "pairs.jsonl"), "loss_scale": "react"}
    flags["dataset"].write_text(flags["dataset"].read_text().replace('"y', '"Action: '))
    with pytest.raises(UsageError, match=r"pairs.jsonl:1: --loss_scale gives this row's tokens weights"):
        one_process.run(**flags)
    assert len(one_process.run(**flags, is_binary_loss_scale=True, max_steps=1).column("loss")) == 1


@pytest.mark.full
def test_the_preview_shows_weights(tiny_model, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [chat("Q", "So Action: a")])
    words = "preview", "--model", tiny_model, "--dataset", path, "--loss_scale", "react"
    assert "[[So ]][[Action: a]]x2[[<|im_end|>]]" in swift(*words, cwd=tmp_path).out
    assert json.loads(swift(*words, "--json", "true", cwd=tmp_path).out)["weights"] == [1, 2, 1]


@pytest.mark.slow
@pytest.mark.full
def test_the_guard_names_a_collective_that_one_rank_issues(tiny_model, uneven_chats, plugin, tmp_path):
    alone = "len(tokens.targets) > 8 and torch.distributed.get_rank() and torch.distributed.all_reduce(torch.ones(3))"
    path = plugin(LOSS.format(CALL, f"{alone}; return -tokens.logprobs"))
    words = "--model", tiny_model, "--dataset", uneven_chats, "--loss_type", "mine", "--external_plugins", path
    command = swift("sft", *words, "--nproc_per_node", 2, "--use_cpu", "true", cwd=tmp_path, code=3)
    assert re.search(rf"rank 1.*{path.name}:5", command.err, re.S), command.err


@pytest.mark.slow
class TestTwoRanks:
    @pytest.mark.parametrize(
        ("engine", "tuner", "loss"),
        cells(
            ["ddp", "zero2", "zero3", "fsdp"],
            ["lora", "full"],
            ["focal", "smoothed"],
            quick=[("zero3", "lora", "focal")],
        ),
    )
    def test_on_every_engine(self, two_ranks, tiny_model, data, engine, tuner, loss):
        assert_trains_as_the_plain_loop(two_ranks(), tiny_model, data, tuner, loss, **ENGINES[engine])

    @pytest.mark.full
    @pytest.mark.parametrize(("engine", "loss"), [("ddp", "focal"), ("zero1", "smoothed"), ("zero3", "dft")])
    def test_on_split_rows(self, two_ranks, tiny_model, data, engine, loss):
        flags = {"sequence_parallel_size": 2, **ENGINES[engine]}
        assert_trains_as_the_plain_loop(two_ranks(), tiny_model, data, "full", loss, **flags)

    @pytest.mark.full
    def test_a_loss_is_not_called_by_a_rank_whose_slice_has_no_trained_token(
        self, two_ranks, one_process, plugin, tmp_path
    ):
        path = plugin(LOSS.format(CALL, "return -tokens.logprobs + 0 * tokens.logprobs.max()"))
        rows = write_rows(tmp_path / "rows.jsonl", [chat(letter * 200, "A") for letter in "abcdef"])
        flags = {"loss_type": "mine", "external_plugins": path, "dataset": rows, "max_steps": 2}
        whole = one_process.run(**flags).column("loss")
        for layout in "chunks", "whole_logits":
            split = two_ranks().run(**flags, **LAYOUTS[layout], sequence_parallel_size=2)
            assert split.column("loss") == pytest.approx(whole, abs=1e-4)
