"""The variants of LoRA and of the loss, against transformers' Trainer and plain PEFT."""

import json

import pytest
import torch
from jobs import (
    ENGINES,
    LEARNING_RATE,
    ROWS_PER_STEP,
    STEPS,
    assert_same_curves,
    assert_same_weights,
    cells,
)
from oracle import labelled_rows, mean_loss, train_with_trainer, with_lora
from peft import PeftModel
from tiny import write_rows
from toy_models import chat
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, DataCollatorForSeq2Seq

from swift.config.errors import UsageError
from swift.llm.data.batching.micro_batch import collate
from swift.llm.data.rows import Sequence
from swift.llm.model.objective import ForwardPath, Objective
from swift.llm.model.settings import LossSettings
from swift.llm.tasks.sft import Sft

pytestmark = pytest.mark.slow

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
WHOLE = ["embed_tokens", "lm_head"]
# Our flags, and the same for PEFT and for from_pretrained.
VARIANTS = {
    "dora": ({"use_dora": True}, {"use_dora": True}, {}),
    "rslora": ({"use_rslora": True}, {"use_rslora": True}, {}),
    "whole": ({"modules_to_save": WHOLE}, {"modules_to_save": WHOLE}, {}),
    "regex": ({"target_regex": r".*\.1\..*(q|up)_proj"}, {"target_modules": r".*\.1\..*(q|up)_proj"}, {}),
    "pissa": ({"init_weights": "pissa"}, {"init_lora_weights": "pissa"}, {}),
    "yarn": ({"rope_scaling": "yarn", "max_model_len": 4000}, {}, {"rope_parameters": YARN}),
    "qlora": ({"quant_method": "bnb", "quant_bits": 4}, {}, {"quantization_config": BitsAndBytesConfig(**NF4)}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_trains_as_trainer_does_and_loads_in_peft(one_process, tiny_model, uneven_chats, tmp_path, variant):
    flags, for_peft, for_loading = VARIANTS[variant]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    model = with_lora(AutoModelForCausalLM.from_pretrained(tiny_model, **for_loading), **for_peft)
    rows, options = labelled_rows(tokenizer, uneven_chats), {"steps": STEPS, "learning_rate": LEARNING_RATE}
    lines = train_with_trainer(
        model, rows, DataCollatorForSeq2Seq(tokenizer), tmp_path, rows_per_step=ROWS_PER_STEP, **options
    )

    run = one_process.run(save_steps=3, **flags)

    assert_same_curves(run, lines)
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model, **for_loading), run.checkpoint)
    for module in (*loaded.modules(), *model.modules()):
        module.support_avx512bf16_for_cpu = False  # That kernel of bitsandbytes cannot take layers this narrow.
    assert mean_loss(loaded, tokenizer, uneven_chats) == pytest.approx(
        mean_loss(model, tokenizer, uneven_chats), abs=1e-4
    )
    assert_same_weights(run, one_process.run(resume_from_checkpoint=run.folder / "checkpoint-3", **flags), tolerance=0)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_new_tokens_are_learned_saved_and_resumed(one_process, tmp_path, tuner):
    (tmp_path / "tokens.txt").write_text("<cat>\n<dog>\n")
    flags = {"dataset": write_rows(tmp_path / "rows.jsonl", [chat("Q", "<cat>")] * 6), "tuner_type": tuner}
    run = one_process.run(new_special_tokens=[tmp_path / "tokens.txt", "<eel>"], save_steps=3, **flags)
    tokenizer = AutoTokenizer.from_pretrained(run.checkpoint)
    assert tokenizer.encode("<cat><dog><eel>", add_special_tokens=False) == [*range(len(tokenizer))][-3:]
    cat, dog, _ = next(value for name, value in run.weights.items() if "lm_head" in name or tuner == "full")[-3:]
    assert not torch.equal(cat, dog)
    assert_same_weights(run, one_process.run(resume_from_checkpoint=run.folder / "checkpoint-3", **flags), tolerance=0)


@pytest.mark.parametrize("head", ["fused", "trained"])
def test_dft_weighs_each_token_by_its_probability(tiny_model, head):
    ours, plain = (AutoModelForCausalLM.from_pretrained(tiny_model) for _ in range(2))
    ids = torch.arange(20, 50)
    losses = torch.nn.functional.cross_entropy(plain(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    (expected := (losses * torch.exp(-losses).detach()).sum()).backward()
    objective = Objective(ours, Sft(), None, LossSettings(enable_dft_loss=True)).train()
    objective.take(ForwardPath(False, head))
    batch = collate([Sequence(ids.numpy(), (ids > 20).numpy())], padded=False)
    (loss := objective(batch)[0]).backward()
    torch.testing.assert_close(
        [loss, *(p.grad for p in ours.parameters())], [expected, *(p.grad for p in plain.parameters())]
    )
    torch.testing.assert_close(objective.eval()(batch)[0], losses.sum())


@pytest.mark.parametrize("padded", [True, False])
def test_neftune_noise_is_bounded_by_each_rows_length_and_only_in_training(tiny_model, padded):
    model, seen = AutoModelForCausalLM.from_pretrained(tiny_model), []
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(0, 1)))
    objective = Objective(model, Sft(), None, LossSettings(neftune_noise_alpha=5.0))
    objective.take(ForwardPath(padded))
    batch = collate([Sequence(ids.numpy(), (ids > 0).numpy()) for ids in map(torch.arange, (64, 16))], padded=padded)
    objective.eval()(batch), objective.train()(batch)
    noise = (seen[1] - seen[0]).abs()
    assert [noise[:64].max().item(), noise[64:80].max().item()] == pytest.approx(
        [5 / (n * 32) ** 0.5 for n in (64, 16)], rel=0.02
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"target_regex": "q_proj"}, "must match a whole name"),
        ({"modules_to_save": "lm_haed"}, "matches no module"),
        ({"quant_bits": 4, "tuner_type": "full"}, "cannot change"),
        ({"quant_bits": 4, "deepspeed": "zero3"}, "cannot be sharded"),
        ({"quant_bits": 8, "use_dora": True}, "needs a GPU"),
        ({"rope_scaling": "yarn"}, "needs --max_model_len"),
    ],
)
def test_what_cannot_work_is_refused(one_process, flags, cause):
    with pytest.raises(UsageError, match=cause):
        one_process.run(**flags)


def test_a_plugin_runs_before_the_model_is_read(one_process, tmp_path):
    (tmp_path / "plugin.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'x').close()")
    one_process.run(external_plugins=tmp_path / "plugin.py", max_steps=1)
    assert (tmp_path / "ran").exists()


ON_RANKS = {name: flags for name, (flags, _, _) in VARIANTS.items() if name in ("dora", "whole", "pissa", "qlora")}
ON_RANKS["tokens"] = {"new_special_tokens": ["ab", "cd"]}


@pytest.mark.slow
class TestTwoRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def alone(cls, one_process):
        return {name: one_process.run(**flags) for name, flags in ON_RANKS.items()}

    @pytest.mark.parametrize(
        ("engine", "variant"),
        cells(["ddp", "zero2"], ON_RANKS, quick=[])
        + cells(["zero3", "fsdp"], sorted(ON_RANKS.keys() - {"qlora"}), quick=[]),
    )
    def test_a_variant_gives_one_process_losses(self, two_ranks, alone, engine, variant):
        run = two_ranks().run(**ON_RANKS[variant], **ENGINES[engine])
        assert_same_curves(run, alone[variant].result["log_history"])
        assert_same_weights(run, alone[variant])
