"""Validation that generates gives transformers' greedy answers on every engine, and its scores pick the checkpoint."""

import json

import pytest
import torch
from jobs import ENGINES, assert_same_weights, cells
from peft import AutoPeftModelForCausalLM
from tiny import save_separate_experts, write_rows
from toy_models import chat
from transformers import AutoTokenizer

from swift import InferArguments, TrainArguments, infer_main
from swift.config.errors import SwiftError, UsageError
from swift.pipelines.train.prediction import with_best_score

pytestmark = pytest.mark.slow
QUESTIONS = ["a", "bcd ef" * 9, "fed", "ab ab", "c" * 30]
PLUGIN = """
from swift.rewards import orms

def falling(completions, trainer_state, **columns):
    return [-trainer_state.global_step * weight for weight in columns["weight"]]

def fragile(completions, trainer_state, **columns):
    return [1 / (trainer_state.global_step - 2) for _ in completions]

orms.update(Falling=falling, fragile=fragile)
"""


def answers(run, step=None):
    lines = [json.loads(line) for line in (run.folder / "predict.jsonl").read_text().splitlines()]
    return [line for line in lines if step in (None, line["global_step"])]


def responses(run):
    return [line["response"] for line in answers(run, run.result["global_step"])]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """The stop word ends the answers at different lengths, so ranks finish at different times."""
    rows = [chat(question, "abc") | {"id": number, "weight": 1} for number, question in enumerate(QUESTIONS)]
    path = write_rows(tmp_path_factory.mktemp("questions") / "rows.jsonl", rows)
    return {"predict_with_generate": True, "val_dataset": path, "max_new_tokens": 12, "stop_words": [*"abcdefghijklm"]}


@pytest.fixture(scope="module")
def predicted(one_process, flags):
    return one_process.run(**flags, save_steps=2)


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plugin") / "scores.py").write_text(PLUGIN)
    return path


def test_the_answers_are_transformers_greedy_ones(predicted, flags):
    model = AutoPeftModelForCausalLM.from_pretrained(predicted.checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(predicted.checkpoint)
    expected = []
    for question in QUESTIONS:
        inputs = tokenizer.apply_chat_template(chat(question)["messages"], add_generation_prompt=True)
        ids = model.generate(torch.tensor([inputs["input_ids"]]), max_new_tokens=12, do_sample=False)
        text = tokenizer.decode(ids[0, len(inputs["input_ids"]) :]).split("<|im_end|>")[0]
        expected.append(text[: min([text.index(stop) + 1 for stop in flags["stop_words"] if stop in text] or [None])])
    assert responses(predicted) == expected
    assert len({*map(len, expected)}) > 2
    assert [(line["global_step"], line["id"], line["labels"]) for line in answers(predicted)] == [
        (step, row, "abc") for step in (2, 4, 5) for row in range(len(QUESTIONS))
    ]


def test_it_logs_the_scores_and_changes_no_weights(predicted, reference_runs):
    for name in ("rouge-1", "rouge-2", "rouge-l", "bleu-4", "exact_match", "loss"):
        assert len(predicted.column(f"eval_{name}")) == 3
    assert predicted.result["best_metric"] == max(predicted.column("eval_rouge-l"))
    assert_same_weights(predicted, reference_runs["lora"], tolerance=0)


def test_a_resume_in_place_keeps_each_validation_once(one_process, flags, predicted):
    first = one_process.run(**flags, save_steps=2)
    again = {"output_dir": first.folder, "resume_from_checkpoint": first.folder / "checkpoint-2"}
    assert answers(one_process.run(**flags, **again, save_steps=2)) == answers(predicted)


@pytest.mark.full
def test_sampled_answers_and_their_scores_are_those_of_swift_infer(one_process, flags, tmp_path):
    flags = flags | {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2}
    run = one_process.run(**flags, per_device_eval_batch_size=2)
    del flags["predict_with_generate"]
    path = tmp_path / "answers.jsonl"
    result = infer_main(InferArguments(adapters=run.checkpoint, **flags, metric="rouge", result_path=path))
    assert responses(run) == [json.loads(line)["response"] for line in path.read_text().splitlines()]
    assert run.column("eval_rouge-1") == [result["rouge-1"]]


@pytest.mark.full
def test_a_users_reward_picks_the_best_checkpoint_and_stops_early(one_process, flags, plugin):
    own = {"external_plugins": plugin, "eval_metric": "Falling", "early_stop_interval": 2}
    run = one_process.run(**flags, **own, save_steps=1)
    assert run.column("eval_Falling") == [-1, -2, -3]
    assert run.result["best_model_checkpoint"] == str(run.folder / "checkpoint-1")


@pytest.mark.full
def test_a_metric_that_fails_later_is_named_and_costs_nothing(one_process, flags, plugin, tmp_path):
    with pytest.raises(SwiftError, match=r"(?s)ZeroDivisionError.*scores.py:8|scores.py:8.*ZeroDivisionError"):
        one_process.run(**flags, external_plugins=plugin, eval_metric="fragile", eval_steps=2, output_dir=tmp_path)
    assert (tmp_path / "checkpoint-2").is_dir()
    assert len((tmp_path / "predict.jsonl").read_text().splitlines()) == len(QUESTIONS)


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"metric_for_best_model": "rouge-x"}, "takes one of .*rouge-l"),
        ({"eval_metric": "jsn"}, "Did you mean json"),
        ({"predict_with_generate": False, "metric_for_best_model": "rouge-l"}, "needs --predict_with_generate"),
        ({"predict_with_generate": False, "eval_metric": "nlg"}, "Add --predict_with_generate"),
        ({"val_dataset": ()}, "validates on none"),
    ],
)
def test_a_score_that_would_not_be_there_is_refused(one_process, flags, own, cause):
    with pytest.raises(UsageError, match=cause):
        one_process.run(**flags | own)


@pytest.mark.parametrize(("names", "best"), [("nlg json", "rouge-l"), ("exact_match rouge", "exact_match")])
def test_the_first_score_that_is_asked_for_picks_the_best_checkpoint(flags, names, best):
    args = TrainArguments(model="m", dataset="d", **flags, eval_metric=names.split())
    assert with_best_score(args).metric_for_best_model == best


def test_the_labels_have_the_name_that_is_trained(prepare, write):
    rows = write([chat("Who?", "I am {{NAME}}."), chat("你是谁", "{{NAME}}")])
    records = prepare(rows, val_dataset=[rows], model_name=["小黄", 'The "Bot"']).validation.records()
    assert [record.decode()["messages"][-1]["content"] for record in records] == ['I am The "Bot".', "小黄"]


@pytest.mark.full
def test_a_score_that_the_labels_do_not_get_is_named_before_training(one_process, flags, capfd):
    with pytest.raises(UsageError, match="json_fields"):
        one_process.run(**flags, eval_metric="json", max_steps=1)
    assert "get no score json_fields" in capfd.readouterr().err


def test_sampling_flags_are_not_ignored_in_silence():
    args = TrainArguments(model="m", dataset="d", max_new_tokens=5)
    assert args.idle_flags() == ["--max_new_tokens has no effect without --predict_with_generate."]


class TestTwoRanks:
    @pytest.mark.parametrize("engine", cells(["ddp", "zero2", "zero3", "fsdp"], quick=[("zero3",), ("fsdp",)]))
    def test_every_engine_gives_the_same_answers_and_trains_on(self, two_ranks, flags, predicted, engine):
        run = two_ranks().run(**flags, **ENGINES[engine], save_steps=2)
        assert answers(run) == answers(predicted)
        assert_same_weights(run, predicted)

    @pytest.mark.full
    @pytest.mark.parametrize("engine", ["zero3", "fsdp"])
    def test_a_rank_may_have_no_row_and_run_other_experts(self, two_ranks, one_process, flags, tmp_path, engine):
        flags = flags | {"model": save_separate_experts(tmp_path), "trust_remote_code": True, "max_steps": 2}
        flags |= {"val_dataset": f"{flags['val_dataset']}#1", "eval_steps": 1}
        assert answers(two_ranks().run(**flags, **ENGINES[engine])) == answers(one_process.run(**flags))

    @pytest.mark.full
    @pytest.mark.parametrize("engine", ["zero3", "fsdp"])
    @pytest.mark.parametrize("family", ["qwen3_vl", "internvl"])
    def test_ranks_may_have_different_media(self, two_ranks, one_process, vlm, family, engine):
        flags = vlm(family) | {"predict_with_generate": True, "max_new_tokens": 5, "max_steps": 2, "eval_steps": 1}
        flags |= {"val_dataset": flags["dataset"]}
        expected = answers(one_process.run(**flags))
        assert answers(two_ranks().run(**flags, **ENGINES[engine])) == expected
        assert not any("error" in line for line in expected)
