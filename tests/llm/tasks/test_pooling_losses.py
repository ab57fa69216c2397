"""Classifiers, embedding models and rerankers train as in transformers and sentence-transformers, on any layout."""

import pytest
import torch
import transformers
from jobs import ENGINES, LEARNING_RATE, ROWS_PER_STEP, assert_same_weights, cells, shared_ranks
from tiny import write_rows
from tiny_pooling import CLASSES, pooling_rows, save_encoder

pytestmark = pytest.mark.slow
STEPS = 3
# Plain SGD shows any error in a gradient's size, which Adam would hide.
PLAIN = {"max_steps": STEPS, "optim": "sgd", "max_grad_norm": 0, "weight_decay": 0, "lr_scheduler_type": "constant"}
CASES = {
    "single": ("single", {"task_type": "seq_cls"}),
    "multi": ("multi", {"task_type": "seq_cls", "problem_type": "multi_label_classification"}),
    "regression": ("regression", {"task_type": "seq_cls"}),
    "infonce": ("triplets", {"task_type": "embedding"}),
    "matryoshka": ("triplets", {"task_type": "embedding", "mrl_dims": {"32": 1, "8": 0.5}}),
    "cosine": ("scored", {"task_type": "embedding"}),
    "contrastive": ("binary", {"task_type": "embedding", "loss_type": "contrastive"}),
    "online": ("binary", {"task_type": "embedding", "loss_type": "online_contrastive"}),
    "pointwise": ("lists", {"task_type": "reranker"}),
    "listwise": ("lists", {"task_type": "reranker", "loss_type": "listwise_reranker"}),
    "generative": ("lists", {"task_type": "generative_reranker", "loss_type": "listwise_reranker"}),
}


def flags_of(pooling, family, case, **more):
    rows, own = CASES[case]
    files = {"model": pooling.model(family), "dataset": pooling.rows(rows)}
    return files | PLAIN | own | {"max_tokens_per_micro_batch": 100} | more


def logits_of(model, tokenizer, pairs, case):
    """One text at a time, so that no padding is involved."""
    lines = []
    for pair in pairs:
        messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), pair, strict=False)]
        if case == "generative":
            from swift.llm.data.chat.pooled_inputs import JUDGE, USUAL_INSTRUCTION

            asked = "<Instruct>: {}\n<Query>: {}\n<Document>: {}".format(USUAL_INSTRUCTION, *pair)
            messages = [{"role": "system", "content": JUDGE}, {"role": "user", "content": asked}]
        if tokenizer.chat_template:
            opens = messages[-1]["role"] == "user"
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=opens, return_tensors="pt")
        else:
            inputs = tokenizer(*pair, return_tensors="pt")
        lines.append(model(**inputs).logits[0])
    if case == "generative":
        yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
        return torch.stack([line[-1, yes] - line[-1, no] for line in lines])
    return torch.stack(lines).squeeze(1)


def transformers_loss(folder, case):
    kind = (
        transformers.AutoModelForCausalLM if case == "generative" else transformers.AutoModelForSequenceClassification
    )
    model, tokenizer = kind.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)

    def classified(rows):
        logits = logits_of(model, tokenizer, [[*row.values()][:-1] for row in rows], case)
        labels = {
            "single": lambda label: model.config.label2id[label],
            "multi": lambda label: [float(index in label) for index in range(3)],
            "regression": float,
        }[case]
        targets = torch.tensor([labels(row["label"]) for row in rows])
        return transformers.loss.loss_utils.ForSequenceClassificationLoss(targets, logits, model.config)

    def ranked(rows):
        pairs = ([(row["query"], text) for text in (row["positive"], *row["negatives"])] for row in rows)
        lists = [logits_of(model, tokenizer, own, case) for own in pairs]
        if case != "pointwise":
            return torch.stack([-scores.log_softmax(0)[0] for scores in lists]).mean()
        labels = torch.cat([torch.eye(len(scores))[0] for scores in lists])
        return torch.nn.BCEWithLogitsLoss()(torch.cat(lists), labels)

    return model, ranked if CASES[case][0] == "lists" else classified


def sentence_transformers_loss(folder, case):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    model = SentenceTransformer(str(folder), device="cpu")
    ranking = losses.MultipleNegativesRankingLoss(model, scale=10)
    loss = {
        "infonce": lambda: ranking,
        "matryoshka": lambda: losses.MatryoshkaLoss(model, ranking, [32, 8], [1, 0.5]),
        "cosine": lambda: losses.CosineSimilarityLoss(model),
        "contrastive": lambda: losses.ContrastiveLoss(model),
        "online": lambda: losses.OnlineContrastiveLoss(model),
    }[case]()

    def of_rows(rows):
        columns = list(zip(*(row.values() for row in rows), strict=True))
        labels = None if isinstance(columns[-1][0], str) else torch.tensor(columns.pop())
        return loss([model.preprocess(list(texts)) for texts in columns], labels)

    return model, of_rows


def expected_curves(one_process, flags, case):
    """A run with a rate of 0 saves the first values of a new head."""
    is_embedding = flags["task_type"] == "embedding"
    start = (
        flags["model"] if is_embedding else one_process.run(**flags | {"max_steps": 1, "learning_rate": 0}).checkpoint
    )
    model, loss_of = (sentence_transformers_loss if is_embedding else transformers_loss)(start, case)
    optimizer, rows, lines = torch.optim.SGD(model.parameters(), LEARNING_RATE), pooling_rows(CASES[case][0]) * 2, []
    for step in range(STEPS):
        (loss := loss_of(rows[step * ROWS_PER_STEP :][:ROWS_PER_STEP])).backward()
        lines.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()))
        optimizer.step()
        optimizer.zero_grad()
    return lines


def curves(run):
    return list(zip(run.column("loss"), run.column("grad_norm"), strict=True))


def assert_close(ours, theirs):
    assert [loss for loss, _ in ours] == pytest.approx([loss for loss, _ in theirs], abs=1e-4)
    assert [norm for _, norm in ours] == pytest.approx([norm for _, norm in theirs], rel=1e-3)


QUICK = [("bert", "single"), ("bert", "infonce"), ("bert", "pointwise"), ("decoder", "generative")]
MATRIX = [one for one in cells(["bert", "decoder"], CASES, quick=QUICK) if one.values != ("bert", "generative")]
MATRIX += cells(["roberta", "distilbert", "modernbert"], ["regression", "infonce"], quick=[])


@pytest.mark.parametrize(("family", "case"), MATRIX)
def test_losses_and_gradients_are_the_reference_librarys(one_process, pooling, family, case, capfd):
    flags = flags_of(pooling, family, case, tuner_type="full")
    assert_close(curves(one_process.run(**flags)), expected_curves(one_process, flags, case))
    assert ("padding-free" in capfd.readouterr().out) == (family != "modernbert")


def test_a_classifier_keeps_the_names_of_its_classes(one_process, pooling):
    run = one_process.run(**flags_of(pooling, "bert", "single", tuner_type="full", max_steps=1))
    assert transformers.AutoConfig.from_pretrained(run.checkpoint).id2label == dict(enumerate(CLASSES))


@pytest.mark.full
def test_both_passes_of_the_gradient_cache_drop_the_same_activations(one_process, pooling, tmp_path, monkeypatch):
    from swift.llm.model.readout import Readout

    seen, values = {True: [], False: []}, Readout.values

    def recording(self, *given):
        found = values(self, *given)
        seen[torch.is_grad_enabled()] += [found.detach()] * self.base.training
        return found

    monkeypatch.setattr(Readout, "values", recording)
    model = save_encoder(tmp_path, hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
    one_process.run(**flags_of(pooling, "bert", "infonce", model=model, lora_dropout=0.3, max_steps=1))
    assert len(seen[False]) > 1
    torch.testing.assert_close(seen[True][-len(seen[False]) :], seen[False])


@pytest.mark.full
def test_a_positive_of_the_same_query_is_no_negative(one_process, pooling, tmp_path):
    """Nothing is left to tell these rows' positives from, so the loss is 0."""
    rows = [{"anchor": anchor, "positive": positive} for anchor in ("ag", "bg") for positive in ("ch", "di ej")]
    flags = flags_of(pooling, "bert", "infonce", dataset=write_rows(tmp_path / "rows.jsonl", rows), max_steps=1)
    assert one_process.run(**flags).column("loss") == [0]


@pytest.mark.full
@pytest.mark.parametrize("in_batch", [True, False])
def test_infonces_options_follow_their_definitions(one_process, pooling, in_batch):
    from sentence_transformers import SentenceTransformer

    names = ("use_batch", "include_qq", "include_dd") if in_batch else ()
    options = {"infonce_use_batch": False} | {f"infonce_{name}": True for name in names}
    options |= {"infonce_mask_fake_negative": True, "infonce_fake_neg_margin": 0.02, "infonce_temperature": 0.05}
    run = one_process.run(**flags_of(pooling, "bert", "infonce", max_steps=1, **options))
    model, rows = SentenceTransformer(str(pooling.model("bert")), device="cpu"), pooling_rows("triplets", 6)
    queries, positives, negatives = (
        model.encode([row[name] for row in rows], normalize_embeddings=True, convert_to_tensor=True) for name in rows[0]
    )
    losses = []
    for at, (query, positive) in enumerate(zip(queries, positives, strict=True)):
        others = [index for index in range(6) if index != at and in_batch]
        documents = [negatives[at], *negatives[others], *positives[others]]
        scores = [
            score for text in (*documents, *queries[others]) if (score := query @ text) <= query @ positive + 0.02
        ]
        scores += [positive @ text for text in documents if in_batch]
        losses.append(-(torch.stack([query @ positive, *scores]) / 0.05).log_softmax(0)[0].item())
    assert run.column("loss") == pytest.approx([sum(losses) / 6], abs=1e-4)


@pytest.mark.full
def test_ranking_metrics_are_scikit_learns(one_process, pooling):
    from sklearn.metrics import label_ranking_average_precision_score, ndcg_score

    flags = flags_of(pooling, "decoder", "listwise", tuner_type="full", max_steps=1)
    run = one_process.run(**flags, val_dataset=flags["dataset"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.checkpoint)
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(run.checkpoint), []
    for row in pooling_rows("lists"):
        pairs = [(row["query"], text) for text in (row["positive"], *row["negatives"])]
        given = [torch.eye(len(pairs))[0].tolist()], [logits_of(model, tokenizer, pairs, "listwise").tolist()]
        found.append([label_ranking_average_precision_score(*given), ndcg_score(*given)])
    assert run.column("eval_mrr") + run.column("eval_ndcg") == pytest.approx(torch.tensor(found).mean(0).tolist())
    assert run.column("shared_tokens")[0] > 0.1


@pytest.mark.full
@pytest.mark.parametrize(("family", "case"), [("bert", "single"), ("bert", "infonce"), ("decoder", "generative")])
@pytest.mark.parametrize(
    "more", [{"gradient_checkpointing": True}, {"padding_free": False}, {"attn_impl": "eager"}], ids=str
)
def test_the_forward_path_changes_nothing(one_process, pooling, family, case, more):
    flags = flags_of(pooling, family, case)
    assert_close(curves(one_process.run(**flags, **more)), curves(one_process.run(**flags)))


@pytest.mark.full
@pytest.mark.parametrize(("family", "case"), [("distilbert", "single"), ("bert", "infonce"), ("decoder", "listwise")])
@pytest.mark.parametrize("more", [{"torch_dtype": "bfloat16"}, {"torch_dtype": "float16"}, {"quant_bits": 8}], ids=str)
def test_lower_precisions_start_near_the_same_loss(one_process, pooling, family, case, more):
    flags = flags_of(pooling, family, case, max_steps=1)
    assert one_process.run(**flags, **more).column("loss") == pytest.approx(
        one_process.run(**flags).column("loss"), rel=0.1
    )
    assert one_process.run(**flags, **more, dry_run=True).result["rows"] == 12


@pytest.mark.full
def test_a_step_of_1024_rows_keeps_the_activations_of_one_micro_batch(one_process, pooling, tmp_path):
    class Saved:
        alive = most = 0

        def __init__(self, tensor):
            self.tensor, self.size = tensor.detach(), tensor.nbytes * (tensor.dim() > 2)
            Saved.alive += self.size
            Saved.most = max(Saved.most, Saved.alive)

        def __del__(self):
            Saved.alive -= self.size

    def most_bytes(rows):
        Saved.most, data = 0, write_rows(tmp_path / f"{rows}.jsonl", pooling_rows("triplets", rows))
        sizes = {"gradient_accumulation_steps": rows, "max_tokens_per_micro_batch": 1000, "max_steps": 1}
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            one_process.run(**flags_of(pooling, "bert", "infonce", dataset=data, **sizes))
        return Saved.most

    assert most_bytes(1024) < 1.3 * most_bytes(128)


@pytest.mark.full
def test_validation_correlations_are_scipys(one_process, pooling):
    from scipy.stats import pearsonr, spearmanr
    from sentence_transformers import SentenceTransformer

    flags = flags_of(pooling, "bert", "cosine", tuner_type="full", metric_for_best_model="spearman_cosine")
    run = one_process.run(**flags, val_dataset=flags["dataset"])
    first, second, scores = zip(*(row.values() for row in pooling_rows("scored")), strict=True)
    model = SentenceTransformer(str(run.checkpoint), device="cpu")
    cosines = model.similarity_pairwise(model.encode(list(first)), model.encode(list(second))).numpy()
    assert run.column("eval_pearson_cosine") == pytest.approx([pearsonr(scores, cosines)[0]], abs=1e-4)
    assert run.result["best_metric"] == pytest.approx(spearmanr(scores, cosines)[0], abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(("family", "case"), [("distilbert", "single"), ("bert", "infonce"), ("decoder", "listwise")])
def test_an_adapter_resumes_exactly(one_process, pooling, family, case):
    flags = flags_of(pooling, family, case, optim="adamw_torch", lora_dropout=0.2, max_negative_samples=2)
    whole = one_process.run(**flags, save_steps=1)
    assert_same_weights(one_process.run(**flags, resume_from_checkpoint=whole.folder / "checkpoint-1"), whole, 0)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_three_ranks_under_zero3_train_as_one_process(one_process, pooling, tmp_path_factory):
    cases = [("bert", "single", "lora"), ("distilbert", "multi", "full"), ("bert", "infonce", "full")]
    cases += [("decoder", "online", "lora"), ("decoder", "listwise", "lora"), ("decoder", "generative", "full")]
    flags = [flags_of(pooling, family, case, tuner_type=tuner) for family, case, tuner in cases]
    flags = [own | {"val_dataset": f"{own['dataset']}#7"} for own in flags]
    expected = [one_process.run(**own | {"max_tokens_per_micro_batch": 9999}) for own in flags]
    with shared_ranks(3, None, None, tmp_path_factory) as jobs:
        for own, alone in zip(flags, expected, strict=True):
            run = jobs.run(**own, **ENGINES["zero3"])
            assert_close(curves(run), curves(alone))
            assert run.column("eval_loss") == pytest.approx(alone.column("eval_loss"), abs=1e-4)


class TestTwoRanks:
    @pytest.mark.parametrize("engine", cells(["ddp", "zero2", "fsdp"], quick=[("ddp",)]))
    @pytest.mark.parametrize("case", cells(["infonce", "pointwise"], quick=[("infonce",)]))
    def test_every_engine_trains_as_one_process(self, two_ranks, one_process, pooling, engine, case):
        flags = flags_of(pooling, "bert", case, dataset=f"{pooling.rows(CASES[case][0])}#7")  # A step has one row.
        assert_close(curves(two_ranks().run(**flags, **ENGINES[engine])), curves(one_process.run(**flags)))

    @pytest.mark.full
    @pytest.mark.parametrize("task_type", ["seq_cls", "embedding", "reranker", "generative_reranker"])
    def test_images_on_one_rank_only(self, two_ranks, one_process, vlm, tmp_path, task_type):
        from tiny_vision import noise

        noise(40, 56).save(tmp_path / "a.png")
        rows = [{"query": f"ab {at}", "positive": f"cd {at}", "negative": "ef"} for at in range(6)]
        rows = [{"text": f"ab {at}", "label": at % 2} for at in range(6)] if task_type == "seq_cls" else rows
        rows[0]["images"], rows[1]["positive_images"] = ["a.png"], [["a.png"]]
        flags = {"model": vlm("qwen3_vl")["model"], "dataset": write_rows(tmp_path / "rows.jsonl", rows), **PLAIN}
        flags |= {"task_type": task_type, "strict": True, "generative_reranker_positive_token": "a"}
        flags |= {"generative_reranker_negative_token": "b", "max_steps": 2}
        assert_close(curves(two_ranks().run(**flags, **ENGINES["zero3"])), curves(one_process.run(**flags)))
