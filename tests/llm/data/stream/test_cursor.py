"""From any position, a cursor gives the records that reading the whole file gives, and reads little before them."""

import csv
import gzip
import io
import json
import os
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from huggingface_hub import constants, hf_api
from pyarrow import ipc, parquet
from streams import DatasetHub

from swift.config.errors import SwiftError, UsageError
from swift.llm import hub
from swift.llm.data.readers import json_rows, read_records, sized_file
from swift.llm.data.readers.sources import DataSource
from swift.llm.data.readers.stalls import ReadingActivity
from swift.llm.data.settings import ReaderSettings
from swift.llm.data.stream.cursor import Cursor
from swift.llm.data.stream.position import SourcePosition


def table(size):
    return [{"query": f"问 {n}" + ',\n"more"' * (n % 7 == 0), "response": f"é{n}"} for n in range(size)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" * (1 + n % 2) for n, row in enumerate(rows))


def delimited(rows, names=("query", "response")):
    writer = csv.DictWriter(text := io.StringIO(), names)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def columnar(new_writer, rows, **options):
    whole, file = pyarrow.Table.from_pylist(rows), io.BytesIO()
    with new_writer(file, whole.schema) as writer:
        writer.write_table(whole, **options)
    return file.getvalue()


def workbook(rows):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for cells in [list(rows[0]), *(list(row.values()) for row in rows)]:
        book.active.append(cells)
    book.save(file)
    return file.getvalue()


FORMATS = {
    "a.jsonl": jsonl,
    "bom.jsonl": lambda rows: jsonl(rows).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.jsonl": lambda rows: jsonl(rows).replace("\n", "\r").encode("utf-16"),
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows).encode()),
    "pretty.json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    "one-line.json": json.dumps,
    "a.csv": lambda rows: "A title\n" + delimited(rows),
    "joined.csv": lambda rows: delimited(rows[:300]) + "Part two\n" + delimited(rows[300:], ("response", "query")),
    "a.txt": lambda rows: "".join(f"{row['response']}\n" for row in rows),
    "a.parquet": lambda rows: columnar(parquet.ParquetWriter, rows, row_group_size=250),
    "file.arrow": lambda rows: columnar(ipc.new_file, rows, max_chunksize=250),
    "stream.arrow": lambda rows: columnar(ipc.new_stream, rows, max_chunksize=250),
    "a.xlsx": workbook,
}


def walk(spec, start=None, most=None, **settings):
    source, start = DataSource.parse(spec, ReaderSettings(streams=True, **settings)), start or SourcePosition()
    start, found = SourcePosition(**json.loads(json.dumps(asdict(start)))), []
    with closing(Cursor(source, start, 0.0, ReadingActivity())) as cursor:
        while cursor.upcoming and len(found) != most:
            found.append((cursor.upcoming, cursor.position))
            cursor.advance()
    return found


def records(found):
    return [record for record, _ in found]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_goes_on_from_any_position(write, monkeypatch, name):
    monkeypatch.setattr(json_rows, "_CHUNK", 4001)
    path = write(FORMATS[name](table(900)), name)
    whole, found = list(read_records(Path(path))), walk(path)
    assert records(found) == whole
    assert len(whole) == 900
    moved = [at for at, (_, position) in enumerate(found) if not position.skip]
    for at in {*moved[:4], moved[-1], 299, 300, 640, 899}:
        assert records(walk(path, found[at][1])) == whole[at:], at
    assert name == "a.xlsx" or max(position.skip for _, position in found) <= 502


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "pretty.json", "a.parquet", "file.arrow"])
@pytest.mark.full
def test_a_late_position_reads_a_small_part_of_the_file(write, monkeypatch, name):
    rows = [{"query": os.urandom(1000).hex(), "response": str(n)} for n in range(50_000)]
    path = write(FORMATS[name](rows), name)
    position, sizes, read = walk(path)[-10][1], [], sized_file.LocalFile._read
    monkeypatch.setattr(sized_file.LocalFile, "_read", lambda *given: sizes.append(given[-1]) or read(*given))
    assert [json.loads(record.text) for record in records(walk(path, position, most=5))] == rows[-10:-5]
    assert sum(sizes) < os.path.getsize(path) / 5


def test_a_glob_goes_on_in_its_file_and_a_count_ends_it(write, tmp_path):
    for number in (1, 2, 10):
        write(table(5), f"part-{number}.jsonl")
    found = walk(spec := f"{tmp_path}/part-*.jsonl#12")
    assert [Path(record.source).name for record in records(found)[9:]] == [
        *("part-2.jsonl:5", "part-10.jsonl:1", "part-10.jsonl:2")
    ]
    write("not read again", "part-1.jsonl")
    assert walk(spec, found[7][1]) == found[7:]


@pytest.mark.parametrize(("answer", "seeks"), [("row['response'] * 2", True), ("self.random_state.rand()", False)])
def test_a_preprocessor_that_has_state_sees_all_rows_again(write, plugin, answer, seeks):
    path = write(table(600))
    source = f"""
        from swift.dataset import DatasetMeta, RowPreprocessor, register_dataset
        class Twice(RowPreprocessor):
            def preprocess(self, row):
                return [row | {{"response": str({answer})}}] * (len(row["query"]) % 3)
        register_dataset(DatasetMeta(dataset_path={path!r}, preprocess_func=Twice()))
    """
    plugins = {"external_plugins": (str(plugin(source)),)}
    found = walk(path, **plugins)
    assert walk(path, found[-21][1], **plugins) == found[-21:]
    assert bool(found[-21][1].mark) == seeks


def test_a_file_that_shrinks_or_is_replaced_is_named(write):
    path = write(table(20_000))
    position = walk(path, most=300)[-1][1]
    with closing(Cursor(DataSource.parse(path, ReaderSettings()), position, 0.0, ReadingActivity())) as cursor:
        os.truncate(path, 500_000)
        with pytest.raises(SwiftError, match=r"chat\.jsonl had [\d,]+ bytes, and now ends before byte 500,001"):
            list(iter(lambda: cursor.advance() or cursor.upcoming, None))
    with pytest.raises(UsageError, match=r"chat\.jsonl had [\d,]+ bytes, and has changed"):
        walk(path, position)


@pytest.fixture
def served(monkeypatch, tmp_path):
    rows = table(3000)
    files = {"train-1.parquet": FORMATS["a.parquet"](rows), "train-2.jsonl": jsonl(rows).encode()}
    with closing(DatasetHub(files)) as server:
        template = f"{server.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        settings = {"HF_HUB_OFFLINE": False, "ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_DOWNLOAD_TIMEOUT": 0.5}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(sized_file, "_BLOCK", 2**15)
        monkeypatch.setattr(hub, "_PAUSES_BEFORE_RETRIES", (0,) * 5)
        yield server


def texts(found):
    return [json.loads(record.text) for record in records(found)]


def test_a_hub_is_read_in_parts_and_failed_reads_are_tried_again(served, tmp_path):
    faults = [429, "cut", "hang", 503]
    served.fault = lambda name, start: faults.pop() if faults and start and name.endswith("jsonl") else None
    found = walk("some/set")
    assert (texts(found), faults) == (table(3000) * 2, [])
    assert found[-1][0].source == "some/set/train-2.jsonl:4499"
    assert walk("some/set", found[5000][1]) == found[5000:]
    assert not list(tmp_path.glob("**/train-*"))


@pytest.mark.parametrize(("status", "words", "code"), [(503, "in 6 tries: status 503", 1), (403, "HF_TOKEN", 2)])
def test_a_hub_that_keeps_failing_is_named_with_the_file(served, status, words, code):
    served.fault = lambda name, start: status if start else None
    with pytest.raises(SwiftError, match=rf"some/set/train-1\.parquet: .*{words}") as raised:
        walk("some/set")
    assert raised.value.exit_code == code


def test_a_server_without_ranges_has_its_files_downloaded(served, caplog):
    served.sends_parts = False
    assert texts(walk("some/set")) == table(3000) * 2
    assert "sends only whole files" in caplog.text
