"""Adapters that plain PEFT saved with another vocabulary, or for another class of the model."""

import shutil

import pytest
import torch
from answers import deployed, greedy, greedy_about_images, responses
from jobs import ENGINES, Jobs, assert_same_curves
from oracle import mean_loss
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import save_tiny_model, tiny_causal_lm, write_rows
from tiny_vision import save_tiny_vlm
from toy_models import chat, toy_tokenizer
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from swift import deploy_main, export_main, infer_main
from swift.config.errors import UsageError
from swift.llm.model.adapters.tuning import check_adapter
from swift.llm.model.loading.source import find_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = len(toy_tokenizer("chatml"))
NEW = [ROWS, ROWS + 1]
QUESTION = [{"role": "user", "content": "a <cat> b <dog>"}]
IDS = torch.arange(20, 40)[None]
WEIGHTS = "adapter_model.safetensors"


def save_adapter(model, folder, saving=None, **options):
    """Returns the adapted model, with every weight that is trained moved from its first value."""
    torch.manual_seed(1)
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    adapted.save_pretrained(folder, **saving or {})
    return adapted.eval()


def with_new_tokens(base, folder, multiple=None, auto_class=AutoModelForCausalLM, **options):
    tokenizer, model = AutoTokenizer.from_pretrained(base), auto_class.from_pretrained(base)
    tokenizer.add_tokens(["<cat>", "<dog>"])
    torch.manual_seed(2)
    model.resize_token_embeddings(len(tokenizer), multiple, mean_resizing=False)
    tokenizer.save_pretrained(folder)
    return save_adapter(model, folder, **options), tokenizer


def answer(adapter, scratch, *more):
    rows, results = write_rows(scratch / "q.jsonl", [{"messages": QUESTION}]), scratch / "answers.jsonl"
    words = [f"--adapters={adapter}", f"--val_dataset={rows}", f"--result_path={results}", *more]
    infer_main([*words, "--max_new_tokens=8", "--temperature=0", "--use_cpu"])
    return responses(results)[0]


def assert_merges_into(expected, adapter, *more, auto_class=AutoModelForCausalLM, ids=IDS):
    folder = export_main([f"--adapters={adapter}", "--merge_lora", *more])
    merged, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(merged(input_ids=ids).logits, expected(input_ids=ids).logits, atol=1e-4, rtol=0)
    return folder


# The options of the base model, and of the adapter.
VOCABULARIES = {
    "saved embeddings": ({}, {}),
    "padded": ({}, {"multiple": 64}),
    "cut to the tokenizer": ({"vocab_size": ROWS + 40}, {}),
    "modules_to_save": ({}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "only the embedding": ({}, {"modules_to_save": ["embed_tokens"]}),
    "only the head": ({}, {"modules_to_save": ["lm_head"]}),
    "kept tied": ({}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "adapted embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "trainable tokens": ({}, {"trainable_token_indices": NEW}),
    "only trainable tokens": (
        {},
        {"trainable_token_indices": {"embed_tokens": NEW, "lm_head": NEW}, "saving": {"save_embedding_layers": False}},
    ),
}


@pytest.mark.parametrize("kind", ["padded", "modules_to_save", "trainable tokens"])
def test_another_vocabulary_is_merged(tiny_model, tmp_path, kind):
    plain, _ = with_new_tokens(tiny_model, adapter := tmp_path / "adapter", **VOCABULARIES[kind][1])
    assert_merges_into(plain, adapter, ids=torch.tensor([[20, *NEW, 21]]))


@pytest.mark.full
@pytest.mark.parametrize("tying", ["tied", "untied"])
@pytest.mark.parametrize("kind", VOCABULARIES)
def test_another_vocabulary_answers_merges_and_trains_on(tmp_path, tmp_path_factory, kind, tying):
    of_base, of_adapter = VOCABULARIES[kind]
    base = save_tiny_model(tmp_path / "base", tiny_causal_lm(tie_word_embeddings=tying == "tied", **of_base))
    plain, tokenizer = with_new_tokens(base, adapter := tmp_path / "adapter", **of_adapter)
    ids = torch.tensor([[20, *NEW, 21]])

    assert answer(adapter, tmp_path) == greedy(plain, tokenizer, QUESTION)
    merged = assert_merges_into(plain, adapter, ids=ids)
    assert AutoTokenizer.from_pretrained(merged).get_vocab() == tokenizer.get_vocab()

    data = write_rows(tmp_path / "rows.jsonl", [chat("a <cat>", "<dog> b")] * 6)
    jobs = Jobs(base, data, tmp_path_factory)
    run = jobs.run(adapters=adapter, max_steps=2, save_steps=1)
    assert run.column("loss")[0] == pytest.approx(mean_loss(plain, tokenizer, data), abs=1e-4)
    resumed = jobs.run(resume_from_checkpoint=run.folder / "checkpoint-1", max_steps=2)
    torch.testing.assert_close(resumed.weights, run.weights, atol=0, rtol=0)
    (resized := AutoModelForCausalLM.from_pretrained(base)).resize_token_embeddings(plain.config.vocab_size)
    loaded = PeftModel.from_pretrained(resized, run.folder / "checkpoint-1")
    assert run.column("loss")[1] == pytest.approx(mean_loss(loaded, tokenizer, data), abs=1e-4)


@pytest.mark.full
def test_a_vision_model_takes_an_adapters_tokenizer_without_a_processor(tmp_path):
    base, sees = save_tiny_vlm(tmp_path / "base", "qwen3_vl"), {"auto_class": AutoModelForImageTextToText}
    plain, tokenizer = with_new_tokens(
        base, adapter := tmp_path / "adapter", saving={"save_embedding_layers": True}, **sees
    )
    merged = assert_merges_into(plain, adapter, **sees)
    assert AutoTokenizer.from_pretrained(merged).get_vocab() == tokenizer.get_vocab()
    assert [answer(adapter, tmp_path)] == greedy_about_images(merged, [{"messages": QUESTION}])


@pytest.mark.slow
@pytest.mark.full
class TestTwoRanks:
    def test_another_vocabulary_trains_on_under_every_engine(self, two_ranks, tiny_model, tmp_path, tmp_path_factory):
        data = write_rows(tmp_path / "rows.jsonl", [chat("a <cat>", "<dog> b")] * 6)
        with_new_tokens(tiny_model, adapter := tmp_path / "adapter", multiple=64)
        with_new_tokens(tiny_model, tokens := tmp_path / "tokens", trainable_token_indices=NEW)
        one_process = Jobs(tiny_model, data, tmp_path_factory)
        alone = {folder: one_process.run(adapters=folder) for folder in (adapter, tokens)}
        jobs = two_ranks(dataset=data)
        for folder, engine in [(adapter, "zero3"), (adapter, "fsdp"), (tokens, "ddp"), (tokens, "zero2")]:
            run = jobs.run(adapters=folder, **ENGINES[engine])
            assert_same_curves(run, alone[folder].result["log_history"])
            torch.testing.assert_close(run.weights, alone[folder].weights, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.full
def test_another_vocabulary_is_served_alone(tiny_model, tmp_path):
    plain, tokenizer = with_new_tokens(tiny_model, adapter := tmp_path / "adapter")
    with deployed(f"--adapters={adapter}", "--served_model_name=m", "--use_cpu", cwd=tmp_path) as client:
        reply = client.chat.completions.create(model="m", messages=QUESTION, max_tokens=8, temperature=0)
    assert reply.choices[0].message.content == greedy(plain, tokenizer, QUESTION)
    with pytest.raises(UsageError, match="Serve it alone"):
        deploy_main([f"--adapters=named={adapter}", "--port=0", "--use_cpu"])


def test_a_vocabulary_that_does_not_fit_is_refused(tiny_model, tmp_path):
    source, (_, tokenizer) = find_model(str(tiny_model)), with_new_tokens(tiny_model, tmp_path)
    with pytest.raises(UsageError, match=r"vocabulary of another size\. Add --merge_lora"):
        check_adapter(source, tmp_path, for_vllm=True)
    tensors = load_file(tmp_path / WEIGHTS)
    save_file(tensors | {(key := "base_model.model.lm_head.weight"): tensors[key] + 1}, tmp_path / WEIGHTS)
    with pytest.raises(UsageError, match="differ in the adapter, and are tied in the model"):
        check_adapter(source, tmp_path)
    tokenizer.add_tokens(["<eel>"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=f"{ROWS + 2} tokens, and its tokenizer has {ROWS + 3}"):
        check_adapter(source, tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    with pytest.raises(UsageError, match="Copy the files of the tokenizer"):
        check_adapter(source, tmp_path)


def rename(adapter, renamings, pattern=None):
    """Writes the adapter as it would be for a class with other paths."""

    def renamed(key):
        name = key.removeprefix("base_model.model.")
        old = next((old for old in renamings if name.startswith(old)), "")
        return "base_model.model." + renamings.get(old, "") + name.removeprefix(old)

    save_file({renamed(key): tensor for key, tensor in load_file(adapter / WEIGHTS).items()}, adapter / WEIGHTS)
    config = LoraConfig.from_pretrained(adapter)
    config.target_modules = pattern or ["q_proj", "v_proj", "qkv"]
    config.save_pretrained(adapter)


LANGUAGE = r"model\.language_model\..*\.[qv]_proj"
BOTH = r".*\.([qv]_proj|qkv)"
TEXT_CLASS = {"model.language_model.": "model."}
OLD_LLAVA = {
    "model.language_model.": "language_model.model.",
    "model.vision_tower.": "vision_tower.vision_model.",
    "lm_head": "language_model.lm_head",
}
# The family, the targets in today's class, the paths of the other class, and its targets if they are no list.
LAYOUTS = {
    "text class": ("gemma3", LANGUAGE, TEXT_CLASS, None),
    "text class by regex": ("qwen3_vl", LANGUAGE, TEXT_CLASS, r"model\.layers\.\d+\.self_attn\.[qv]_proj"),
    "bare model": ("qwen3_vl", BOTH, {"model.": ""}, None),
    "old qwen": (
        "qwen2_5_vl",
        BOTH,
        TEXT_CLASS | {"model.visual.": "visual."},
        r"model\.layers.*[qv]_proj|visual.*qkv",
    ),
    "old llava": ("llava", BOTH, OLD_LLAVA, r"(language_model\.model|vision_tower).*[qv]_proj"),
    "old gemma": ("gemma3", BOTH, OLD_LLAVA, None),
}


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_layout_of_a_vision_model_answers_merges_and_trains_on(tmp_path, tmp_path_factory, layout):
    family, targets, renamings, pattern = LAYOUTS[layout]
    base, sees = save_tiny_vlm(tmp_path / "base", family), AutoModelForImageTextToText
    options = {"modules_to_save": ["layers.1.input_layernorm"], "rank_pattern": {"layers.1.self_attn.q_proj": 2}}
    plain = save_adapter(sees.from_pretrained(base), adapter := tmp_path / "adapter", target_modules=targets, **options)
    rename(adapter, renamings, pattern)

    folder = export_main([f"--adapters={adapter}", "--merge_lora"])
    data = write_rows(tmp_path / "rows.jsonl", [chat("a", "b")] * 6)
    run = Jobs(base, data, tmp_path_factory).run(adapters=adapter, max_steps=1, learning_rate=1e-12)

    expected = plain.merge_and_unload().state_dict()
    torch.testing.assert_close(sees.from_pretrained(folder).state_dict(), expected)
    loaded = PeftModel.from_pretrained(sees.from_pretrained(base), run.checkpoint)
    torch.testing.assert_close(loaded.merge_and_unload().state_dict(), expected)
    assert [answer(adapter, tmp_path)] == greedy_about_images(folder, [{"messages": QUESTION}])


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_an_adapter_of_the_bare_model_fits_the_model_with_its_head(tmp_path, family):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2} if family == "gpt_oss" else {}
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "base", tiny_causal_lm(family, **experts)))
    options = {"target_parameters": ["experts.gate_up_proj", "layers.1.mlp.experts.down_proj"]} if experts else {}
    options |= {"target_modules": r"layers\.0\..*q_proj", "task_type": "FEATURE_EXTRACTION"}
    bare = save_adapter(AutoModel.from_pretrained(tmp_path / "base"), adapter := tmp_path / "adapter", **options)
    model.model = bare.merge_and_unload()
    assert_merges_into(model, adapter)
    with pytest.raises(UsageError, match=r"another class of the model does\. Add --merge_lora"):
        check_adapter(find_model(str(tmp_path / "base")), adapter, for_vllm=True)


def test_a_vision_models_adapter_fits_its_text_class_unless_a_weight_would_be_lost(tiny_model, tmp_path):
    plain = save_adapter(AutoModelForCausalLM.from_pretrained(tiny_model), adapter := tmp_path / "adapter")
    rename(adapter, {"model.": "model.language_model."}, LANGUAGE)
    assert_merges_into(plain, adapter)

    tensors, tower = load_file(adapter / WEIGHTS), "base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight"
    damaged = shutil.copytree(adapter, tmp_path / "damaged")
    for changed, cause in [
        (tensors | {tower: torch.ones(4, 16)}, r"visual.* is \(4, 16\) in the adapter and absent in the model"),
        ({key: value for key, value in tensors.items() if ".1." not in key}, r"layers\.1.* is absent in the adapter"),
    ]:
        save_file(changed, damaged / WEIGHTS)
        with pytest.raises(UsageError, match=cause):
            check_adapter(find_model(str(tiny_model)), damaged)
