"""`swift infer` and `swift deploy` give the classes, vectors and scores of transformers and sentence-transformers."""

import json
import os
import urllib.error
import urllib.request

import numpy as np
import psutil
import pytest
import tiny
import tiny_vision
import torch
import transformers
from answers import deployed, read_lines, responses
from peft import PeftModel
from tiny import write_rows
from tiny_pooling import CLASSES, pooling_rows, save_decoder, save_encoder

from swift import InferArguments, infer_main
from swift.config.errors import UsageError
from swift.llm.data.chat.pooled_inputs import JUDGE, USUAL_INSTRUCTION

VLLM = os.environ.get("SWIFT_TEST_VLLM")
ON_VLLM = {"infer_backend": "vllm", "vllm_executable": VLLM, "vllm_enforce_eager": True, "torch_dtype": "float32"}
NEEDS_VLLM = [pytest.mark.vllm, pytest.mark.skipif(not VLLM, reason="set SWIFT_TEST_VLLM")]
BACKENDS = [pytest.param({}, id="transformers"), pytest.param(ON_VLLM, id="vllm", marks=NEEDS_VLLM)]
Classifier = transformers.AutoModelForSequenceClassification

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(autouse=True)
def _sizes_that_vllms_kernels_take(monkeypatch):
    for name, size in {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}.items():
        monkeypatch.setitem(tiny.SIZES, name, size)
    monkeypatch.setitem(tiny_vision.TOWER, "hidden_size", 64)


@pytest.fixture
def bert(tmp_path):
    return save_encoder(tmp_path / "bert", hidden_size=64, num_attention_heads=2, max_position_embeddings=128)


@pytest.fixture
def infer(tmp_path):
    def run(rows, **flags):
        files = {"val_dataset": write_rows(tmp_path / "rows.jsonl", rows), "result_path": tmp_path / "out.jsonl"}
        return infer_main(InferArguments(**files, **flags))

    return run


def with_head(folder, outputs):
    torch.manual_seed(0)
    Classifier.from_pretrained(folder, num_labels=outputs).save_pretrained(target := folder.with_name("classifier"))
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(target)
    return target


def sentence_transformer(folder):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(str(folder), prompts={"query": "ag ", "document": "bh "})
    model.save(str(target := folder.with_name("embedder")))
    return model, target


def post(client, route, key="a-key", **body):
    request = urllib.request.Request(client.url + route, json.dumps(body).encode(), {"Authorization": f"Bearer {key}"})
    try:
        with urllib.request.urlopen(request, timeout=100) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)["error"]["message"]


@torch.no_grad()
def logits_of(model, tokenizer, *texts):
    return model.eval()(**tokenizer(*texts, truncation=True, return_tensors="pt")).logits[0]


@pytest.mark.full
@pytest.mark.parametrize("merged", [False, True])
def test_a_classifiers_adapter_answers_as_in_peft_and_the_job_continues(one_process, pooling, infer, merged, tmp_path):
    base, rows = pooling.model("bert"), [*pooling_rows("single"), {"text": "ag " * 500}, {"text": "ag", "label": 9}]
    flags = {"model": base, "dataset": pooling.rows("single"), "task_type": "seq_cls", "tuner_type": "lora"}
    adapter = one_process.run(**flags, learning_rate=0.01, max_steps=2).checkpoint
    summary, lines = infer(rows, adapters=adapter, merge_lora=merged), read_lines(path := tmp_path / "out.jsonl")

    model = PeftModel.from_pretrained(Classifier.from_pretrained(base, num_labels=3), adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    expected = torch.stack([logits_of(model, tokenizer, row["text"]) for row in rows[:-1]]).softmax(1)
    np.testing.assert_allclose([line["probs"] for line in lines[:-1]], expected, atol=1e-4)
    assert responses(path) == [*(CLASSES[index] for index in expected.argmax(1)), None]
    assert "rows.jsonl:14: the label 9 is out of range" in lines[-1]["error"]
    assert summary["acc"] == pytest.approx(sum(line["response"] == line["label"] for line in lines[:12]) / 13)

    again = InferArguments(adapters=adapter, val_dataset=tmp_path / "rows.jsonl", result_path=path)
    assert infer_main(again) == summary


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cross_encoder_ranks_documents(bert, infer, backend, tmp_path):
    folder, rows = with_head(bert, 1), pooling_rows("lists")
    summary, model = infer(rows, model=folder, **backend), pytest.importorskip("sentence_transformers").CrossEncoder
    model, ranks = model(str(folder)), []
    for row, scores in zip(rows, responses(tmp_path / "out.jsonl"), strict=True):
        expected = model.predict([(row["query"], text) for text in (row["positive"], *row["negatives"])])
        np.testing.assert_allclose(scores, expected, atol=1e-4)
        ranks.append((expected >= expected[0]).sum())
    assert summary["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_embedding_model_keeps_its_pooling_and_prompts(bert, infer, backend, tmp_path):
    (model, folder), triplets = sentence_transformer(bert), pooling_rows("triplets")
    texts = [row["anchor"] for row in triplets]
    infer([*({"text": text} for text in texts), *triplets], model=folder, **backend)
    found = responses(tmp_path / "out.jsonl")
    np.testing.assert_allclose(found[:12], model.encode(texts), atol=1e-4)
    for row, scores in zip(triplets, found[12:], strict=True):
        vectors = model.encode_query([row["anchor"]]), model.encode_document([row["positive"], row["negative"]])
        np.testing.assert_allclose(scores, model.similarity(*vectors)[0], atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("task_type", ["generative_reranker", "seq_cls", "embedding"])
@torch.no_grad()
def test_a_decoder_is_read_at_its_last_token(task_type, infer, backend, tmp_path):
    folder, rows = save_decoder(tmp_path / "decoder"), pooling_rows("scored", 6)
    folder = with_head(folder, 3) if task_type == "seq_cls" else folder
    rows = rows if task_type == "generative_reranker" else [{"text": row["sentence1"]} for row in rows]
    infer(rows, model=folder, task_type=task_type, max_length=512, **backend)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = (Classifier if task_type == "seq_cls" else transformers.AutoModelForCausalLM).from_pretrained(folder)
    for row, line in zip(rows, read_lines(tmp_path / "out.jsonl"), strict=True):
        messages = [{"role": "user", "content": row.get("text")}]
        if task_type == "generative_reranker":
            asked = f"<Instruct>: {USUAL_INSTRUCTION}\n<Query>: {row['sentence1']}\n<Document>: {row['sentence2']}"
            messages = [{"role": "system", "content": JUDGE}, {"role": "user", "content": asked}]
        opens = task_type != "embedding"
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=opens, return_tensors="pt")
        if task_type == "seq_cls":
            expected = model(**inputs).logits[0].softmax(0)
        elif task_type == "embedding":
            expected = torch.nn.functional.normalize(model.model(**inputs).last_hidden_state[:, -1])[0]
        else:
            yes, no = model(**inputs).logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])]
            expected = (yes - no).sigmoid()
        np.testing.assert_allclose(line.get("probs", line["response"]), expected, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_a_vision_language_model_embeds_images(infer, backend, tmp_path):
    folder, image = tiny_vision.save_tiny_vlm(tmp_path / "vlm", "qwen3_vl"), tiny_vision.noise(64, 64)
    image.save(tmp_path / "0.png")
    rows = [{"text": "<image>What?", "images": ["0.png"]}, {"text": "What?"}]
    infer(rows, model=folder, task_type="embedding", max_length=512, **backend)
    model, processor = (auto.from_pretrained(folder) for auto in (transformers.AutoModel, transformers.AutoProcessor))
    for images, vector in zip([[image], []], responses(tmp_path / "out.jsonl"), strict=True):
        parts = [{"type": "image"}] * len(images) + [{"type": "text", "text": "What?"}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}])
        last = model(**processor(text=[text], images=images or None, return_tensors="pt")).last_hidden_state[0, -1]
        np.testing.assert_allclose(vector, last / last.norm(), atol=1e-4)


@pytest.mark.full
def test_an_embedding_adapter_is_compared_with_its_base(one_process, pooling, infer, capsys):
    flags = {"model": pooling.model("bert"), "dataset": pooling.rows("triplets"), "task_type": "embedding"}
    adapter = one_process.run(**flags, tuner_type="lora", learning_rate=0.03, max_steps=6).checkpoint
    results = infer(pooling_rows("triplets"), adapters=adapter, compare_base=True, temperature=0.5)["results"]
    base, tuned = results.values()
    assert responses(base["result_path"]) != responses(tuned["result_path"])
    assert tuned["mrr"] > base["mrr"]
    printed = "".join(capsys.readouterr())
    assert "rows by mrr, from base" in printed
    assert "--temperature has no effect" in printed


@pytest.mark.full
def test_the_openai_client_gets_embeddings_from_an_engine_that_is_restarted(bert, tmp_path):
    (model, folder), texts = sentence_transformer(bert), [row["text"] for row in pooling_rows("single")]
    with deployed(f"--model={folder}", "--max_batch_size=4", "--max_queue=0", cwd=tmp_path) as client:

        def embed(texts, **options):
            return [one.embedding for one in client.embeddings.create(model="embedder", input=texts, **options).data]

        np.testing.assert_allclose(embed(texts), model.encode(texts), atol=1e-4)
        ids = model.tokenizer(texts)["input_ids"]
        np.testing.assert_allclose(embed(ids, encoding_format="float"), model.encode(texts), atol=1e-4)
        assert post(client, "/v1/embeddings", input=texts)["usage"]["prompt_tokens"] == sum(map(len, ids))
        (engine,) = [one for one in psutil.Process(client.command.process.pid).children(True) if _is_engine(one)][-1:]
        engine.kill()
        short = embed(texts[0], dimensions=8, extra_body={"prompt_name": "query"})
        np.testing.assert_allclose(short, model.encode_query(texts[:1], truncate_dim=8), atol=1e-4)
        cosines = model.similarity(model.encode_query(texts[:2]), model.encode_document(texts[2:4])).diagonal()
        scored = post(client, "/score", text_1=texts[:2], text_2=texts[2:4])["data"]
        np.testing.assert_allclose([one["score"] for one in scored], cosines, atol=1e-4)
        for bad in {"input": []}, {"input": [[10**6]]}, {"dimensions": 65}, {"prompt_name": "x"}, {"echo": True}:
            assert post(client, "/v1/embeddings", **{"input": "ag"} | bad)[0] == 400
        assert post(client, "/v1/embeddings", key="wrong", input="ag")[0] == 401
        status, message = post(client, "/classify", input="ag")
        assert status == 404
        assert "/v1/embeddings" in message


def _is_engine(process):
    return "swift.llm.infer.engines.local.server" in process.cmdline()


@pytest.mark.full
def test_a_reranker_is_served_in_vllms_and_ms_swifts_forms(bert, tmp_path):
    folder, (query, *documents) = with_head(bert, 1), [row["text"] for row in pooling_rows("single", 6)]
    model, tokenizer = Classifier.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    logits = torch.cat([logits_of(model, tokenizer, query, document) for document in documents])
    with deployed(f"--model={folder}", cwd=tmp_path) as client:
        results = post(client, "/v2/rerank", query=query, documents=documents, top_n=3)["results"]
        raw = post(client, "/score", queries=query, documents=documents, use_activation=False)["data"]
        (alone,) = post(client, "/classify", input=query)["data"]
        pair = [{"role": "user", "content": query}, {"role": "assistant", "content": documents[0]}]
        (choice,) = client.chat.completions.create(model="classifier", messages=pair).choices
        assert post(client, "/v1/chat/completions", messages=pair[:1])[0] == 400
        assert post(client, "/score", text_1=documents[:2], text_2=documents)[0] == 400
        assert post(client, "/v1/completions", prompt=query)[0] == 404
    best = logits.sigmoid().topk(3)
    assert [(one["index"], one["document"]["text"]) for one in results] == [(at, documents[at]) for at in best.indices]
    np.testing.assert_allclose([one["relevance_score"] for one in results], best.values, atol=1e-4)
    np.testing.assert_allclose([one["score"] for one in raw], logits, atol=1e-4)
    np.testing.assert_allclose(alone["probs"], logits_of(model, tokenizer, query).sigmoid(), atol=1e-4)
    np.testing.assert_allclose(choice.message.content, logits[:1].sigmoid(), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("bert", {}, "generates no text"),
        ("bert", {"task_type": "seq_cls"}, "no trained head"),
        ("bert", {"task_type": "embedding", "metric": "rouge"}, "rouge does not fit"),
        ("distilbert", {"task_type": "embedding", "infer_backend": "vllm"}, "this is distilbert"),
    ],
)
def test_what_cannot_answer_is_refused_before_it_loads(pooling, family, flags, cause):
    with pytest.raises(UsageError, match=cause):
        infer_main(InferArguments(model=pooling.model(family), dry_run=True, **flags))
