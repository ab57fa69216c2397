"""Stray quotes and joined exports are read as they were meant, or named by their lines."""

import csv
import json

import pytest
from pyarrow import ipc, parquet
from test_formats import as_columns, as_lines, as_table, as_workbook

from swift.config.errors import UsageError
from swift.llm.data.chat.conversation import parse_conversation
from swift.llm.data.readers import read_records

BOM = "\ufeff"
FIRST, SECOND = [("Q1", "A1"), ("Q2", "A2")], [("Q3", "A3"), ("Q4", "A4")]
SWAPPED = [pair[::-1] for pair in SECOND]
ONE, TWO = ([{"query": query, "response": response} for query, response in part] for part in (FIRST, SECOND))


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_records(tmp_path / name))

    return read


def pairs(records):
    return [tuple(message.content for message in parse_conversation(one.decode()).messages) for one in records]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "rows",
    [
        ['Q|"open', 'Q|12 inches"'],
        ['Q|"open', "Q|A", "", "Why f(x)?|A", 'Q|12"'],
        ['"Q|A', "Q|A", 'Size 12"|A'],
        ['"Q|A', "Q|A", 'Q|12"'],
        ['Q|"open', "Q|A", '12"|A'],
        ['Q|"Well, yes', "Q|A", "short", "Q|A", 'Q|No, 12"'],
    ],
)
def test_rows_between_stray_quotes_are_named_by_both_lines(read, rows, separator):
    first, *bad, last = read("\n".join(["query|response", "Q1|A1", *rows, "Q2|A2"]).replace("|", separator))
    assert pairs([first, last]) == FIRST
    assert len(bad) == len([row for row in rows if row])
    assert all(f"opens on line 3 and closes on line {len(rows) + 2}" in one.fault for one in bad)


def test_a_stray_quote_that_meets_a_quoted_cell_costs_one_line(read):
    bad, *good = read('query,response\nQ,"open\nQ1,A1\nQ2,"A2"\n')
    assert "opens on line 2 and runs into a quote on line 4" in bad.fault
    assert pairs(good) == FIRST


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "cell",
    [
        "Dear Ann,\nyes, it is.\nBest, Bo",
        "Well, yes\nand no, too; maybe",
        "Try:\nf(a,b)\ng(c,d)",
        "int a;\nint b;\n\treturn;",
        "Install:\ntorch>=2,<3",
        "if x:\n    return a,b",
        "Total:\n1,000 euros",
        "name,age\nAnn,3\nBo,4",
        "Here:\n```\na,b\n1,2\n3,4\n5,6\n```",
        'Say:\n"a",b',
        "The header is\nquery,response\nas always",
    ],
)
def test_a_cell_of_several_lines_is_kept(read, cell, separator):
    rows = [("Q", cell), (cell, "A"), (cell, cell)]
    assert pairs(read(as_table(rows, delimiter=separator, lineterminator="\n"))) == rows


def test_quoting_every_cell_keeps_one_that_looks_like_rows(read):
    rows = [("Q", "Here:\na,b\nc,d")]
    assert pairs(read(as_table(rows, quoting=csv.QUOTE_ALL))) == rows


@pytest.mark.parametrize("bom", ["", BOM])
@pytest.mark.parametrize("line_end", ["\r\n", ""])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    ("rows", "header"),
    [(SECOND, ("query", "response")), (SECOND, ("Query", "RESPONSE")), (SWAPPED, ("response", "query"))],
)
def test_joined_tables_read_as_the_separate_ones(read, caplog, rows, header, quoting, line_end, bom):
    first = as_table(FIRST, quoting=quoting).rstrip() + line_end
    assert pairs(read(bom + first + bom + as_table(rows, header, quoting=quoting))) == FIRST + SECOND
    assert not caplog.text


@pytest.mark.parametrize(
    "content",
    [
        as_table(FIRST, above="Export, May 2026\n\n") + as_table(SECOND, above="Export, June 2026\n\n"),
        as_table(FIRST, above="sep=,\n") + as_table(SECOND, above="sep=,\n"),
        as_table(FIRST) + as_table(SECOND, above="More answers\n\n"),
        as_table(FIRST) + as_table(SECOND, above=f"{BOM}More answers,June\n"),
        as_table(FIRST).rstrip() + as_table(SECOND, above=f"{BOM}More answers\n"),
        as_table(FIRST) + as_table(SECOND, ("question", "answer")),
        as_table(FIRST) + BOM + as_table(SWAPPED, ("answer", "question")),
        as_table(FIRST) + as_table([(7, *pair) for pair in SWAPPED], ("id", "response", "query")),
        ",query,response\n0,Q1,A1\n1,Q2,A2,query,response\n0,Q3,A3\n1,Q4,A4",
        as_table(FIRST).encode("utf-16") + as_table(SWAPPED, ("response", "query")).encode("utf-16"),
        as_workbook([["query", "response"], *FIRST, [], ["June"], ["Response", "Query"], *SWAPPED]),
        as_lines(ONE) + BOM + as_lines(TWO),
        as_lines(ONE).rstrip() + as_lines(TWO),
        as_lines(ONE).rstrip() + BOM + as_lines(TWO),
        as_lines(ONE) + json.dumps(TWO),
        json.dumps(ONE) + "\n" + as_lines(TWO),
        BOM + json.dumps(ONE) + BOM + json.dumps(TWO, indent=1),
        as_columns(ONE, ipc.new_stream) + as_columns(TWO, ipc.new_stream),
    ],
    ids=lambda _: "",
)
def test_titles_other_names_and_other_formats_may_be_joined(read, content):
    assert pairs(read(content)) == FIRST + SECOND


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_table(FIRST) + as_table(SWAPPED, ("answer", "question")), "a.csv:4: .* may be a row, or a header"),
        (as_table(FIRST) + as_table(SECOND, delimiter=";"), "a.csv:4: a header with another separator"),
        (as_columns(ONE, parquet.ParquetWriter) + as_columns(TWO, parquet.ParquetWriter), "several files joined"),
        (as_columns(ONE, ipc.new_file) + as_columns(TWO, ipc.new_file), "several files joined"),
        (2 * as_workbook([["query", "response"], *FIRST]), "several files joined"),
    ],
    ids=lambda _: "",
)
def test_a_join_that_cannot_be_read_is_named(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_a_title_that_may_be_a_row_is_named(read, caplog):
    read(as_table(FIRST) + as_table(SECOND, above="Export, June\n"))
    assert "a.csv:4 is read as a row, but it may hold a title" in caplog.text


def test_a_row_that_holds_column_names_is_a_row(read):
    rows = [("The opposite of this", "input", "output"), ("Antonym", "input", "output"), ("Say", "it", "text")]
    records = read(as_table(rows, ("instruction", "input", "output")))
    assert [tuple(record.decode().values()) for record in records] == rows
