"""Files as people save them give the tokens of a clean one."""

import csv
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import ipc, parquet
from rows import arguments, lines, text, trained
from toy_models import chat, toy_tokenizer

from swift.config.errors import UsageError
from swift.llm.data.chat.conversation import parse_conversation
from swift.llm.data.readers import read_records
from swift.llm.data.store.inputs import check_files
from swift.llm.tasks.sft import Sft

PAIRS = [
    ("Agent?", "007"),
    ("Sodium, né?", "NA"),
    ('Say "no;thing"', "null"),
    ("Price\nin €?", "1.50"),
    ("好?", "a\u2028b"),
]
FLAT = [{"query": query, "response": response} for query, response in PAIRS]
CHATS = [chat(*pair) for pair in PAIRS]


def as_lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def as_table(rows=PAIRS, header=("query", "response"), above="", **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *rows])
    return above + file.getvalue()


def as_workbook(rows, formats=()):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for cell, form in dict(formats).items():
        book.active[cell].number_format = form
    book.save(file)
    return file.getvalue()


def as_columns(rows, writer):
    table, file = pyarrow.Table.from_pylist(rows), io.BytesIO()
    with writer(file, table.schema) as stream:
        stream.write_table(table)
    return file.getvalue()


FILES = {
    "array.json": json.dumps(CHATS),
    "pretty.json": json.dumps(CHATS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(FLAT, indent=1),
    "lines.json": as_lines(CHATS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in FLAT),
    "crlf.jsonl": "\ufeff" + as_lines(FLAT, "\r\n\r\n"),
    "utf16.jsonl": as_lines(FLAT).encode("utf-16"),
    "utf16be.json": json.dumps(FLAT).encode("utf-16-be"),
    "packed.jsonl.gz": gzip.compress(as_lines(CHATS).encode()),
    "fenced.json": f"```json\n{json.dumps(CHATS, indent=2)}\n```\n",
    "fenced.jsonl": f"```jsonl\n{as_lines(FLAT)}```",
    "fenced.csv": as_table(above="```csv\n") + "```\n",
    "plain.csv": as_table(),
    "bom.CSV": as_table().encode("utf-8-sig"),
    "semicolons.csv": as_table(delimiter=";"),
    "declared.csv": as_table(above="sep=|\r\n", delimiter="|"),
    "titled.csv": as_table(above="Our answers, 2026\r\n,\r\n\r\n"),
    "like a header.csv": as_table(above="Prompt, completion\r\n"),
    "header.csv": as_table(header=(" Question ", "ANSWER")),
    "bare.csv": as_table([("", ""), *PAIRS, ("", "")]),
    "nested.csv": as_table([[json.dumps(row["messages"])] for row in CHATS], ["Messages"]),
    "pandas.csv": as_table([[n, row["messages"]] for n, row in enumerate(CHATS)], ["", "messages"]),
    "tabs.tsv": as_table(delimiter="\t"),
    "excel.txt": as_table(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(as_table().encode()),
    "sheet.xlsx": as_workbook([["Our answers"], [], ["Query", "Response"], *PAIRS]),
    "table.parquet": as_columns(CHATS, parquet.ParquetWriter),
    "stream.arrow": as_columns(FLAT, ipc.new_stream),
    "file.arrow": as_columns(CHATS, ipc.new_file),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_tokens(write, prepare, name):
    data = prepare(write(FILES[name], name), strict=True)
    assert data.train.fingerprint == prepare(write(CHATS)).train.fingerprint
    assert [trained(row) for row in data.train] == [[f"{answer}<|im_end|>"] for _, answer in PAIRS]


def test_a_row_is_named_by_the_line_that_it_begins_on(write, prepare):
    assert lines(prepare(write(FILES["titled.csv"], "a.csv")).train) == [5, 6, 7, 8, 10]
    assert lines(prepare(write(FILES["array.jsonl"])).train) == [2, 6, 10, 14, 18]
    assert lines(prepare(write(FILES["sheet.xlsx"], "a.xlsx")).train) == [4, 5, 6, 7, 8]


def test_a_number_is_the_text_that_was_written_or_shown(write, prepare):
    answers = ["42", "1.50", "007"]
    sheet = as_workbook([["query", "response"], ["Q", 42], ["Q", 1.5], ["Q", 7]], {"B3": "0.00", "B4": "000"})
    numbers = "".join(f'{{"query": "Q", "response": {answer}}}\n' for answer in ("42", "1.50", '"007"'))
    for path in write(sheet, "a.xlsx"), write(numbers):
        assert [trained(row) for row in prepare(path).train] == [[f"{answer}<|im_end|>"] for answer in answers]


@pytest.mark.parametrize(("encoding", "answer"), [("gbk", "你好，世界"), ("cp1252", "déjà vu")])  # noqa: RUF001
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_an_encoding_is_never_guessed(write, prepare, encoding, answer, name):
    pairs = [("Q", "A")] * 20 + [("Q", answer)]
    path = write((as_table(pairs) if name == "a.csv" else as_lines(chat(*p) for p in pairs)).encode(encoding), name)
    with pytest.raises(UsageError, match=r":2[12]: .*--encoding"):
        check_files(arguments(path), Sft())
    assert trained(prepare(path, encoding=encoding).train[-1]) == [f"{answer}<|im_end|>"]


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_encoding_flag_leaves_a_unicode_file_alone(write, saved_as):
    path = Path(write(as_lines(10 * FLAT).encode(saved_as)))
    assert [record.decode() for record in read_records(path, "cp1252")] == 10 * FLAT


def test_a_damaged_line_of_a_utf8_file_costs_one_row(write):
    good = as_lines(FLAT).encode()
    records = list(read_records(Path(write(good + b'{"query": "\xff", "response": "A"}\n' + good))))
    assert [record.source.rpartition(":")[2] for record in records if record.fault] == ["6"]
    assert [record.decode() for record in records if not record.fault] == 2 * FLAT


@pytest.mark.parametrize("names", [[], ["a.png"], ["[1] a.png"], ["a.png", "b c.png"]])
def test_a_table_may_hold_a_list_of_images(write, names):
    spellings = [json.dumps(names), repr(names), *([f" {''.join(names)} "] if len(names) < 2 else [])]
    rows = [("Q", "A", spelling, "[]") for spelling in spellings]
    header = ("query", "response", "Images", "audios")
    for path in write(as_table(rows, header), "a.csv"), write(as_workbook([header, *rows]), "a.xlsx"):
        questions = [parse_conversation(record.decode()).messages[0] for record in read_records(Path(path))]
        assert [[item.sources[0] for item in question.media] for question in questions] == [names] * len(rows)


def test_nan_stands_for_no_image():
    assert parse_conversation(chat("Q", "A", images=float("nan"))) == parse_conversation(chat("Q", "A"))


def test_a_cell_beyond_the_last_name_is_an_error(write, prepare):
    with pytest.raises(UsageError, match="3 cells, and the header 2"):
        prepare(write("query,response,\nQ,Hello, world\n", "a.csv"))


def test_a_stray_quote_costs_one_line(write, prepare):
    data = prepare(write('query,response\nQ,"open\n' + "Q,A\n" * 20, "a.csv"))
    assert lines(data.train) == list(range(3, 23))


def test_two_tools_gain_no_null_from_a_shared_schema(write, prepare):
    tools = [{"name": name, "parameters": {"properties": {key: {"type": "string"}}}} for name, key in ("ax", "by")]
    rows, tokenizer = [chat("Q", "A", tools=[tool]) for tool in tools], toy_tokenizer("qwen3")
    from_table = prepare(write(as_columns(rows, parquet.ParquetWriter), "a.parquet"), tokenizer=tokenizer).train
    assert from_table.fingerprint == prepare(write(rows), tokenizer=tokenizer).train.fingerprint
    assert "null" not in text(from_table[0], tokenizer)


cells = st.text(st.sampled_from("ab07 ,;|\t\"'\n\\{[é好🙂\u2028\x85\x0c"), min_size=1, max_size=8).map("<{}>".format)


@settings(max_examples=150)
@given(
    pairs=st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    form=st.sampled_from([",", ";", "\t", "lines", "array", "pretty"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    end=st.sampled_from(["\n", "\r\n"]),
    packed=st.booleans(),
)
def test_any_text_survives_any_form(tmp_path_factory, pairs, form, encoding, end, packed):
    rows = [{"query": query, "response": response} for query, response in pairs]
    if len(form) == 1:
        content = as_table(pairs, delimiter=form, lineterminator="\n")
    else:
        content = (
            as_lines(rows)
            if form == "lines"
            else json.dumps(rows, ensure_ascii=False, indent=(form == "pretty") or None)
        )
    path = tmp_path_factory.getbasetemp() / ("any.csv" if len(form) == 1 else "any.json")
    content = content.replace("\n", end).encode(encoding)
    path.write_bytes(gzip.compress(content) if packed else content)
    assert [record.decode() for record in read_records(path)] == rows
