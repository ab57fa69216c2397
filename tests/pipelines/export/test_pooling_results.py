"""Checkpoints and exports of classifiers, embedding models and rerankers give our numbers in other libraries."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from jobs import cells
from tiny import write_rows
from tiny_pooling import CLASSES, pooling_rows

from swift import ExportArguments, export_main
from swift.config.errors import UsageError

pytestmark = pytest.mark.slow
ROWS = {"seq_cls": "single", "embedding": "scored", "reranker": "binary", "generative_reranker": "binary"}
ANSWERS = {"generative_reranker_positive_token": "a", "generative_reranker_negative_token": "b"}


def flags_of(pooling, family, task_type, /, **more):
    rows = pooling.rows(ROWS[task_type])
    flags = {"model": family and pooling.model(family), "dataset": rows, "val_dataset": rows, "task_type": task_type}
    return flags | {"max_steps": 2, "learning_rate": 0.02} | more


def export(**flags):
    return export_main(ExportArguments(**flags))


def loss_elsewhere(folder, task_type, rows=None, **options):
    """All rows go in one padded batch, so their validation loss is ours only if every number is."""
    *texts, labels = map(list, zip(*(row.values() for row in rows or pooling_rows(ROWS[task_type])), strict=True))
    if task_type == "seq_cls":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options)
        tokenizer, batch = transformers.AutoTokenizer.from_pretrained(folder), {"padding": True, "return_tensors": "pt"}
        if tokenizer.chat_template:
            chats = [[{"role": "user", "content": text}] for text in texts[0]]
            inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, **batch)
        else:
            inputs = tokenizer(*texts, **batch)
        classes = [CLASSES.index(name) if options else model.config.label2id[name] for name in labels]
        return F.cross_entropy(model(**inputs).logits, torch.tensor(classes)).item()
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if task_type == "embedding":
        model = SentenceTransformer(str(folder), device="cpu")
        cosines = model.similarity_pairwise(*map(model.encode, texts))
        return F.mse_loss(cosines, torch.tensor(labels)).item()
    scores = CrossEncoder(str(folder), device="cpu").predict(list(zip(*texts, strict=True)), convert_to_tensor=True)
    return F.binary_cross_entropy(scores, torch.tensor(labels).float()).item()


def validation_loss(run):
    return pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


MATRIX = cells(["bert", "decoder"], ROWS, ["full", "lora"], quick=[("bert", "seq_cls", "lora")])
MATRIX = [cell for cell in MATRIX if cell.values[:2] != ("bert", "generative_reranker")]
MATRIX += cells(["roberta", "distilbert", "modernbert"], ["seq_cls", "embedding"], ["lora"], quick=[])


@pytest.mark.parametrize(("family", "task_type", "tuner"), MATRIX)
def test_results_load_elsewhere_and_train_on(one_process, pooling, family, task_type, tuner):
    run = one_process.run(**flags_of(pooling, family, task_type, tuner_type=tuner))
    whole = run.checkpoint
    if tuner == "lora":
        options = {"num_labels": 3} if task_type == "seq_cls" else {}
        options |= {"pad_token_id": transformers.AutoTokenizer.from_pretrained(whole).pad_token_id} if options else {}
        assert loss_elsewhere(run.checkpoint, task_type, **options) == validation_loss(run)
        whole = export(adapters=run.checkpoint, merge_lora=True)
    assert loss_elsewhere(whole, task_type) == validation_loss(run)
    again = one_process.run(**flags_of(pooling, family, task_type, model=whole, learning_rate=0, max_steps=1))
    assert again.column("eval_loss")[-1] == validation_loss(run)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "task_type", "more"),
    [
        ("bert", "embedding", {"pooling": "cls", "max_length": 16}),
        ("bert", "reranker", {"max_length": 16}),
        ("decoder", "embedding", {}),
        ("decoder", "reranker", {"use_chat_template": False}),
        ("decoder", "generative_reranker", ANSWERS),
    ],
)
def test_a_trainings_prompt_and_flags_stay_with_its_result(one_process, pooling, family, task_type, more):
    run = one_process.run(**flags_of(pooling, family, task_type, system="ag {{ bh }}", **more))
    assert loss_elsewhere(export(adapters=run.checkpoint, merge_lora=True), task_type) == validation_loss(run)
    again = one_process.run(**flags_of(pooling, family, task_type, adapters=run.checkpoint, learning_rate=0))
    assert again.column("eval_loss")[-1] == validation_loss(run)


@pytest.mark.full
@pytest.mark.parametrize("task_type", ["embedding", "generative_reranker"])
def test_a_vision_language_model_loads_elsewhere(one_process, pooling, vlm, tmp_path, task_type):
    from tiny_vision import noise

    noise(40, 56).save(image := tmp_path / "a.png")
    rows = [{"query": f"ab {'c' * at}", "positive": f"de {at}", "label": at % 2} for at in range(6)]
    data = write_rows(tmp_path / "rows.jsonl", [rows[0] | {"images": [str(image)]}, *rows[1:]])
    flags = {"model": vlm("qwen3_vl")["model"], "dataset": data, "val_dataset": data}
    run = one_process.run(**flags_of(pooling, None, task_type, **flags, **ANSWERS))
    rows[0]["query"] = {"image": str(image), "text": rows[0]["query"]}
    assert loss_elsewhere(export(adapters=run.checkpoint, merge_lora=True), task_type, rows) == validation_loss(run)


@pytest.mark.full
@pytest.mark.parametrize("family", ["bert", "decoder"])
def test_a_model_of_sentence_transformers_keeps_its_pooling_and_prompts(one_process, pooling, tmp_path, family):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    first = Transformer(str(pooling.model(family)), max_seq_length=24 if family == "bert" else 200)
    modules, prompts = [first, Pooling(first.get_embedding_dimension(), "max")], {"query": "ag ", "other": "bh "}
    theirs = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="other", device="cpu")
    theirs.save(str(tmp_path), create_model_card=False)
    run = one_process.run(**flags_of(pooling, None, "embedding", model=tmp_path, learning_rate=0))
    assert loss_elsewhere(tmp_path, "embedding") == validation_loss(run)
    ours = SentenceTransformer(str(export(adapters=run.checkpoint, merge_lora=True)), device="cpu")
    assert (ours.prompts, ours.max_seq_length) == (theirs.prompts, theirs.max_seq_length)
    texts = [row["text"] for row in pooling_rows("single")]
    for method in ("encode", "encode_query", "encode_document"):
        torch.testing.assert_close(getattr(ours, method)(texts), getattr(theirs, method)(texts))


@pytest.mark.full
def test_a_classifier_is_quantized_by_bnb_and_refused_by_the_other_exports(one_process, pooling, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("swift.llm.quantization.scheme.find_spec", lambda _: True)  # A missing extra is named first.
    run = one_process.run(**flags_of(pooling, "bert", "seq_cls"))
    for flags in ({"to_ollama": True}, {"to_gguf": True}, {"quant_method": "gptq", "quant_bits": 4}):
        with pytest.raises(UsageError, match="--task_type seq_cls"):
            export(adapters=run.checkpoint, **flags)
    folder = export(adapters=run.checkpoint, quant_method="bnb", quant_bits=8)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["load_in_8bit"]
    assert loss_elsewhere(folder, "seq_cls") == pytest.approx(run.column("eval_loss")[-1], abs=0.05)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "rows", "at_export", "in_training"),
    [
        ("bert", "single", {"task_type": "seq_cls", "class_names": CLASSES[::-1]}, {}),
        ("bert", "triplets", {"task_type": "embedding", "infonce_hard_negatives": 0}, {}),
        ("bert", "triplets", {"task_type": "embedding"}, {"infonce_hard_negatives": 0}),
        ("decoder", "lists", {"task_type": "generative_reranker"}, {}),
        ("decoder", "lists", {"task_type": "reranker"}, {"loss_type": "listwise_reranker"}),
    ],
)
def test_exported_rows_train_as_their_file_does(one_process, pooling, tmp_path, family, rows, at_export, in_training):
    model, data = pooling.model(family), shutil.copy(pooling.rows(rows), tmp_path)
    expected = one_process.run(model=model, dataset=data, max_steps=2, **at_export, **in_training).column("loss")
    folder = export(model=model, dataset=data, to_cached_dataset=True, output_dir=tmp_path / "rows", **at_export)
    flags = {"model": model, "dataset": (), "cached_dataset": folder / "train", "task_type": at_export["task_type"]}
    assert one_process.run(**flags, max_steps=2, **in_training).column("loss") == pytest.approx(expected, abs=1e-6)
    if rows == "single":
        with pytest.raises(UsageError, match="--class_names was"):
            one_process.run(**flags, class_names=CLASSES)


@pytest.mark.full
def test_exported_rows_with_numbered_classes_are_split_and_packed(one_process, pooling, tmp_path):
    rows = [row | {"label": at % 2} for at, row in enumerate(pooling_rows("single"))]
    flags = {"model": pooling.model("decoder"), "num_labels": 5, "problem_type": "single_label_classification"}
    data = {"dataset": f"{write_rows(tmp_path / 'rows.jsonl', rows)}#20", "split_dataset_ratio": 0.25}
    folder = export(**flags, **data, to_cached_dataset=True, output_dir=tmp_path / "rows")
    cached = {"dataset": (), "cached_dataset": f"{folder / 'train'}#9", "cached_val_dataset": folder / "val"}
    run, expected = (one_process.run(**flags, **own, packing=True, learning_rate=0) for own in (cached, data))
    assert run.column("eval_loss")[-1] == validation_loss(expected)
