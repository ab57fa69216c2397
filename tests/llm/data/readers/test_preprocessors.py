"""A plug-in's preprocessor rewrites a registered data set's rows wherever they are read."""

import json
import subprocess
import sys

import pytest
from commands import ROOT
from rows import TOKENIZER, arguments, lines, text, trained

from swift.config.errors import UsageError
from swift.llm.data.readers.preprocessing import resolve
from swift.llm.data.settings import ReaderSettings
from swift.llm.data.store.cache import prepare_cached
from swift.llm.data.store.inputs import check_files
from swift.llm.data.store.prepare import HELD_OUT
from swift.llm.data.store.request import DataRequest
from swift.llm.infer.batch.questions import Questions, QuestionSettings
from swift.llm.tasks.sft import Sft
from swift.system.plugins import run_plugins

ROWS = [{"q": f"Q{number}", "a": f"A{number}"} for number in range(20)]
SHOUT = "return super().preprocess({'query': row['q'], 'response': row['a'] + '!'})"


@pytest.fixture
def register(write, plugin):
    def register(body, rows=ROWS, base="ResponsePreprocessor", options="", name="rows.jsonl"):
        return plugin(f"""
            from swift.dataset import *
            class Mine({base}):
                def preprocess(self, row):
                    {body}
            meta = DatasetMeta(dataset_path={write(rows, name)!r}, dataset_name="mine", preprocess_func=Mine({options}))
            register_dataset(meta)
        """)

    return register


def answers(store):
    return [trained(row)[-1].removesuffix("<|im_end|>") for row in store]


def test_the_data_set_is_found_by_name_path_glob_or_folder(register, prepare, tmp_path):
    path, data = register(SHOUT, name="data/rows.jsonl"), tmp_path / "data"
    for spec in ("mine", f"{data}/../data/rows.jsonl", f"{data}/*.jsonl", str(data)):
        assert answers(prepare(spec, external_plugins=path).train) == [f"A{number}!" for number in range(20)]
    assert len(prepare("mine#3", external_plugins=path).train) == 3


@pytest.mark.parametrize(
    ("name", "use_hf", "place"),
    [("on/ms", None, "hf::on/hf:en"), ("mine:zh", False, "ms::on/ms:zh"), ("ms::on/hf", None, "ms::on/ms:en")],
)
def test_a_hub_data_set_is_read_from_the_chosen_hub(plugin, name, use_hf, place):
    meta = "DatasetMeta(ms_dataset_id='on/ms', hf_dataset_id='on/hf', dataset_name='mine', subsets=['en'])"
    run_plugins([plugin(f"from swift.dataset import *\nregister_dataset({meta})")])
    assert resolve(name, ReaderSettings(use_hf=use_hf))[0] == place


def test_a_row_may_become_none_or_several(register, prepare):
    path = register("return [{'query': 'Q', 'response': row['a']}] * (int(row['a'][1:]) % 3) or None", ROWS[:4])
    store = prepare("mine", external_plugins=path).train
    assert (answers(store), lines(store)) == (["A1", "A2", "A2"], [2, 3, 3])


@pytest.mark.parametrize(
    ("base", "options", "row"),
    [
        ("ResponsePreprocessor", "", {"Question": "Q\nR", "answers": ["A", "B"], "system_prompt": "S"}),
        ("ResponsePreprocessor", "columns={'q': 'query'}", {"q": "Q\nR", "solution": "A", "system": "S"}),
        ("AlpacaPreprocessor", "", {"instruction": "Q", "input": "R", "output": "A", "system": "S"}),
        (
            "MessagesPreprocessor",
            "role_key='who', user_role='me'",
            {"system": "S", "conversations": [{"who": "me", "value": "Q\nR"}, {"who": "gpt", "value": "A"}]},
        ),
        ("MessagesPreprocessor", "", {"system": "S", "conversation": "[{'human': 'Q\\nR', 'assistant': 'A'}]"}),
    ],
)
def test_each_base_class_gives_messages(register, prepare, base, options, row):
    body = "row = super().preprocess(row); row['messages'][-1]['content'] += '!'; return row"
    (prepared,) = prepare("mine", external_plugins=register(body, [row], base, options)).train
    turns = ("system", "S"), ("user", "Q\nR"), ("assistant", "A!")
    assert text(prepared) == "\n".join(f"<|im_start|>{role}\n{content}<|im_end|>" for role, content in turns)


def test_held_out_rows_are_rewritten_once_though_the_preprocessor_remembers_rows(register, prepare):
    body = f"seen = vars(self).setdefault('seen', [])\n{' ' * 20}if row not in seen: seen.append(row); {SHOUT}"
    path = register(body, ROWS + ROWS)
    data = prepare("mine", external_plugins=path, split_dataset_ratio=0.25)
    assert sorted(answers(data.train) + answers(data.validation)) == sorted(f"A{number}!" for number in range(20))
    again = prepare(str(data.train.path.with_name(HELD_OUT)), external_plugins=path)
    assert again.train.fingerprint == data.validation.fingerprint
    records = list(data.validation.records())
    assert [record.decode()["messages"][-1]["content"] for record in records] == answers(data.validation)
    assert [record.source for record in records] == [row.source for row in data.validation]


def test_inference_asks_the_rewritten_rows(register):
    flags = {"val_dataset_sample": None, "data_seed": 0, "strict": True, "external_plugins": (str(register(SHOUT)),)}
    first = next(Questions(QuestionSettings(val_dataset=("mine",), **flags)).records())
    assert first.decode()["messages"][-1] == {"role": "assistant", "content": "A0!"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return row['b']", r"rows.jsonl:1: Mine raised KeyError: 'b' \(.*plugin_\w+\.py:4\)"),
        ("return 'text'", r"rows.jsonl:1: preprocess \(.*\.py:3\) returned no row: 'text' is not a dict"),
        ("return {'query': {1}}", r"\{1\} cannot be written as JSON"),
        ("return super().preprocess({'prompt': 1, 'input': 2})", "prompt and input could be the query"),
        ("return None", "no rows in it that its preprocessor keeps"),
    ],
)
def test_a_failure_names_the_row_and_the_line(register, body, message):
    with pytest.raises(UsageError, match=message):
        check_files(arguments("mine", external_plugins=register(body)), Sft())


def test_a_few_failures_are_dropped_rows(register, prepare, caplog):
    data = prepare("mine", external_plugins=register(SHOUT, [*ROWS, {"q": "Q"}]))
    assert data.dropped == {"a plug-in failed on it": 1}
    assert "rows.jsonl:21: Mine raised KeyError" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("preprocess_func=lambda dataset: dataset", "must be an instance of a RowPreprocessor"),
        ("preprocess_func=type('P', (RowPreprocessor,), {'prepare_dataset': id})()", "prepare_dataset would never run"),
        ("split=['test']", "only a data set's training split"),
    ],
)
def test_what_needs_a_whole_data_set_is_refused(plugin, prepare, given, message):
    path = plugin(f"from swift.dataset import *\nregister_dataset(DatasetMeta(dataset_path='a', {given}))")
    with pytest.raises(UsageError, match=message):
        prepare("a", external_plugins=path)


def test_editing_a_plugin_or_a_module_beside_it_ends_its_cached_rows(register, tmp_path):
    (helper := tmp_path / "shouting.py").write_text("MARK = '!'")
    path = register(f"import shouting; {SHOUT}")

    def is_cached(folder):
        check_files(settings := arguments("mine", external_plugins=path), Sft())
        return prepare_cached(DataRequest(settings, Sft(), TOKENIZER, 512, tmp_path / folder)).cached

    assert [is_cached("first"), is_cached("second")] == [False, True]
    for edited in (path, helper):
        edited.write_text(edited.read_text() + "\nEDITED = True")
        assert not is_cached(edited.stem)


@pytest.mark.full
def test_the_example_reads_a_table_and_no_plugin_package_imports_torch():
    program = f"""
import sys, swift.dataset, swift.loss, swift.loss_scale
from swift.llm import DatasetMeta, ResponsePreprocessor, register_dataset
from swift.llm.data.readers.sources import DataSource, ReaderSettings
settings = ReaderSettings(external_plugins=[{str(ROOT / "examples/plugins/preprocessor.py")!r}])
print(next(DataSource.parse("tickets", settings).records()).text)
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, timeout=60)
    assert json.loads(done.stdout)["messages"][-1]["content"] == '{"team": "billing"}'
