"""LoRA on experts that are fused into one tensor, against transformers' Trainer and plain PEFT."""

import json
from functools import cache

import pytest
from answers import greedy, greedy_about_images, responses
from jobs import ENGINES, LEARNING_RATE, ROWS_PER_STEP, STEPS, assert_same_curves, assert_same_weights
from oracle import labelled_rows, mean_loss, train_with_trainer, vision_collator, with_lora
from peft import PeftModel
from peft.tuners.lora.layer import LoraLayer
from tiny import save_tiny_model, tiny_causal_lm, write_rows
from tiny_vision import save_tiny_vlm
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
)

from swift import TrainArguments, export_main, infer_main
from swift.config.errors import UsageError
from swift.llm.model.adapters.tuning import tune
from swift.llm.model.settings import TuningSettings

MLP = ["gate_proj", "up_proj", "down_proj"]
FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
SIZES = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
TEXT = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, **SIZES},
    "glm4_moe": {"n_routed_experts": 4, **SIZES},  # Its first layer is dense, and the second has a shared expert.
}
# What plain PEFT is given in place of `q_proj gate_proj up_proj down_proj`.
FOR_PEFT = {
    "gpt_oss": FUSED,
    "mixtral": {"target_modules": ["q_proj", "w1", "w2", "w3"]},
    "qwen3_moe": {"target_modules": ["q_proj", *MLP]},
    "glm4_moe": {"target_modules": ["q_proj", *MLP]},
    "qwen3_vl_moe": FUSED,
}
QUESTION = [{"role": "user", "content": "abc"}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @cache
    def build(family):
        folder = tmp_path_factory.mktemp(family)
        if family in TEXT:
            return save_tiny_model(folder, tiny_causal_lm(family, **TEXT[family]))
        return save_tiny_vlm(folder, family)

    return build


def sees(folder):
    return "vision_config" in json.loads((folder / "config.json").read_text())


def load(folder, **options):
    return (AutoModelForImageTextToText if sees(folder) else AutoModelForCausalLM).from_pretrained(folder, **options)


def train_plainly(model, folder, data, scratch):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    options = {"rows_per_step": ROWS_PER_STEP, "steps": STEPS, "learning_rate": LEARNING_RATE}
    if sees(folder):
        rows = list(map(json.loads, data.read_text().splitlines()))
        collate = vision_collator(AutoProcessor.from_pretrained(folder))
        return train_with_trainer(model, rows, collate, scratch, **options)
    rows = labelled_rows(tokenizer, data)
    return train_with_trainer(model, rows, DataCollatorForSeq2Seq(tokenizer), scratch, **options)


def adapted_weights(family, **flags):
    model = tune(
        tiny_causal_lm(family, **TEXT[family]),
        TrainArguments(model="m", dataset="d", **flags).settings(TuningSettings),
        None,
    ).model
    return {
        name.partition("layers.")[2].replace(".base_layer", "") + f".{getattr(layer, 'parameter_name', 'weight')}"
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
    }


def test_the_experts_of_gpt_oss_train_as_in_peft(one_process, base, uneven_chats, tmp_path):
    lines = train_plainly(with_lora(load(folder := base("gpt_oss")), **FUSED), folder, uneven_chats, tmp_path)
    assert_same_curves(one_process.run(model=folder, target_modules=["q_proj", *MLP]), lines)


@pytest.mark.full
@pytest.mark.parametrize("family", FOR_PEFT)
def test_experts_train_resume_answer_and_merge_as_in_peft(one_process, base, uneven_chats, tmp_path, family):
    folder, tokenizer = base(family), AutoTokenizer.from_pretrained(base(family))
    lines = train_plainly(plain := with_lora(load(folder), **FOR_PEFT[family]), folder, uneven_chats, tmp_path)
    flags = {"model": folder, "target_modules": ["q_proj", *MLP]}

    run = one_process.run(save_steps=3, **flags)

    assert_same_curves(run, lines)
    loaded = PeftModel.from_pretrained(load(folder), run.checkpoint)
    merged = load(exported := export_main([f"--adapters={run.checkpoint}", "--merge_lora"]))
    losses = [mean_loss(model, tokenizer, uneven_chats) for model in (plain, loaded, merged)]
    assert losses[1:] == pytest.approx([losses[0]] * 2, abs=1e-4)
    assert_same_weights(run, one_process.run(resume_from_checkpoint=run.folder / "checkpoint-3", **flags), tolerance=0)
    rows, results = write_rows(tmp_path / "q.jsonl", [{"messages": QUESTION}]), tmp_path / "answers.jsonl"
    words = [f"--adapters={run.checkpoint}", f"--val_dataset={rows}", "--max_new_tokens=8", "--temperature=0"]
    infer_main([*words, f"--result_path={results}", "--use_cpu"])
    if sees(folder):
        assert responses(results) == greedy_about_images(exported, [{"messages": QUESTION}])
    else:
        assert responses(results) == [greedy(loaded, tokenizer, QUESTION)]
    with pytest.raises(UsageError, match=r"adapts fused experts\. Add --merge_lora"):
        infer_main([*words, "--infer_backend=vllm", "--use_cpu"])


GATE_UP, DOWN = ({f"{n}.mlp.experts.{name}" for n in (0, 1)} for name in ("gate_up_proj", "down_proj"))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"target_modules": ["gate_up_proj"]}, GATE_UP),
        ({"target_modules": ["w1", "w3", "mlp.experts.down_proj"]}, GATE_UP | DOWN),
        ({"target_modules": ["1.mlp.experts.down_proj"]}, {"1.mlp.experts.down_proj"}),
        ({"target_regex": r".*\.1\..*(q|down)_proj"}, {"1.mlp.experts.down_proj", "1.self_attn.q_proj.weight"}),
        ({"target_regex": r".*experts\.\d+\.(gate|up)_proj"}, GATE_UP),
    ],
)
def test_just_the_named_weights_are_adapted(family, flags, expected):
    assert adapted_weights(family, **flags) == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"target_modules": ["q_proj", "up_proj"]}, "Name both, or gate_up_proj"),
        ({"target_modules": ["q_proj", "dwn_proj"]}, "dwn_proj matches no module.*down_proj, gate_up_proj"),
        ({"target_modules": ["q_proj", "down_proj_bias"]}, "down_proj_bias matches no module"),
        ({"modules_to_save": ["head"]}, "head matches no module"),
        ({"target_modules": MLP, "use_dora": True}, "--use_dora does not work on fused experts"),
        ({"target_modules": MLP, "init_weights": "pissa"}, "pissa does not work on fused experts"),
    ],
)
def test_a_target_that_cannot_be_adapted_is_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        adapted_weights("gpt_oss", **flags)


def test_experts_that_are_left_out_are_named(caplog):
    assert not adapted_weights("gpt_oss") & (GATE_UP | DOWN)
    assert "add experts.down_proj experts.gate_up_proj" in caplog.text
    assert adapted_weights("gpt_oss", target_modules=["all-linear", "gate_up_proj", "down_proj"]) > GATE_UP | DOWN
    dense = {"0.mlp.up_proj.weight", "1.mlp.shared_experts.up_proj.weight"}
    assert adapted_weights("glm4_moe", target_modules=["up_proj"]) == dense
    assert "only outside the experts" in caplog.text


@pytest.mark.full
def test_qlora_adapts_the_experts(one_process, base, uneven_chats, tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # That kernel needs wider layers.
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    plain = with_lora(load(folder := base("gpt_oss"), quantization_config=nf4), **FUSED)
    run = one_process.run(model=folder, target_modules=["q_proj", *MLP], quant_bits=4)
    assert_same_curves(run, train_plainly(plain, folder, uneven_chats, tmp_path))


@pytest.mark.full
def test_a_checkpoint_whose_targets_were_passed_over_resumes(one_process, base):
    run = one_process.run(model=base("gpt_oss"), target_modules=["q_proj"], save_steps=3)
    flags = {"model": base("gpt_oss"), "target_modules": ["q_proj", "up_proj"]}
    assert one_process.run(resume_from_checkpoint=run.folder / "checkpoint-3", dry_run=True, **flags).result["steps"]
    assert_same_weights(run, one_process.run(resume_from_checkpoint=run.folder / "checkpoint-3", **flags), tolerance=0)


@pytest.mark.slow
@pytest.mark.full
class TestTwoRanks:
    def test_every_engine_gives_trainers_losses(self, two_ranks, base, uneven_chats, tmp_path):
        folder = base("gpt_oss")
        lines = train_plainly(with_lora(load(folder), **FUSED), folder, uneven_chats, tmp_path)
        jobs = two_ranks(model=folder)
        for engine in ("ddp", "zero2", "zero3", "fsdp"):
            run = jobs.run(target_modules=["q_proj", *MLP], gradient_checkpointing=True, **ENGINES[engine])
            assert_same_curves(run, lines)
