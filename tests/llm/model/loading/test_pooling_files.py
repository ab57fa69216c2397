"""What is read from a pooling model's files, and the chat template that is written into them."""

import json
import shutil
from pathlib import Path

import pytest
from toy_models import TEMPLATES, toy_tokenizer

from swift.config.errors import UsageError
from swift.config.pooling.spec import PoolingSpec
from swift.llm.data.chat.conversation import Conversation, Message
from swift.llm.data.chat.pooled_inputs import PooledInputs
from swift.llm.model.loading.pair_template import PairTemplate
from swift.llm.model.loading.pooling_files import find_spec, saved_spec
from swift.llm.model.loading.source import find_model

FIXTURE = Path(__file__).parents[3] / "fixtures/pooling-v1"
JINJA = '{{ 7 * 7 }} {% raw %} "QUERY" \\n'


def test_the_first_format_is_read_and_a_newer_one_refused(tmp_path):
    assert saved_spec(FIXTURE) == PoolingSpec(
        task_type="seq_cls",
        is_encoder=True,
        chat=False,
        max_length=128,
        separator=3,
        class_names=("billing", "other", "shipping"),
        problem_type="single_label_classification",
    ).with_system("ag")
    (tmp_path / "pooling.json").write_text('{"format_version": 2}')
    with pytest.raises(UsageError, match="Upgrade"):
        saved_spec(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("task_type", ["reranker", "generative_reranker"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_a_pair_gets_the_tokens_of_training_and_users_text_stays_text(family, task_type):
    spec, tokenizer = PoolingSpec(task_type=task_type, is_encoder=False, chat=True), toy_tokenizer(family)
    inputs, options = PooledInputs(spec, tokenizer, 9999, "delete"), PairTemplate(spec, tokenizer).options()
    for system in ("", JINJA):
        pair = Conversation((Message("user", f" a {JINJA}"), Message("assistant", "b ")))
        texts = {"system": system, "query": f" a {JINJA}", "document": "b "}
        messages = [{"role": role, "content": text} for role, text in texts.items() if text]
        ids = tokenizer.apply_chat_template(messages, **options)["input_ids"]
        assert tokenizer.decode(ids) == tokenizer.decode(inputs.sequence(pair, system).ids)


@pytest.mark.slow
def test_the_older_layout_is_read_and_a_dense_module_refused(pooling, tmp_path):
    folder = shutil.copytree(pooling.model("bert"), tmp_path / "model")
    (folder / "1_Pooling").mkdir()
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    files = {
        "modules.json": modules[:2],
        "1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"passage": "ag "}, "default_prompt_name": None},
    }
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    spec = find_spec(find_model(str(folder)), "embedding")
    assert (spec.pooling, spec.normalize, spec.max_length, spec.prompt_for("document")) == ("cls", False, 20, "ag ")
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(UsageError, match="module Dense"):
        find_spec(find_model(str(folder)), "embedding")
