from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift.config.errors import UsageError
from swift.llm.infer.batch.results import ResultFile

JOB = {"the model": "a"}


@settings(max_examples=40)
@given(st.permutations(range(8)), st.sets(st.integers(0, 7)))
def test_no_answer_is_lost_or_doubled_in_any_order_with_any_kills(tmp_path_factory, order, kills):
    path = tmp_path_factory.mktemp("results") / "out.jsonl"
    results = ResultFile(path, JOB)
    for done, index in enumerate(order, start=1):
        results.add(index, {"id": index, "text": "a\u2028b"})
        if index in kills:
            results.close()
            for torn in path, path.with_name(".out.jsonl.job"):
                torn.write_bytes(torn.read_bytes() + b'{"resp')
            results = ResultFile(path, JOB)
        assert {*filter(results.has, range(8))} == {*order[:done]}
    assert [line["id"] for line in results.lines()] == list(range(8))
    results.close()


def test_another_jobs_file_is_left_alone(tmp_path):
    (foreign := tmp_path / "foreign.jsonl").write_text("precious")
    with closing(ResultFile(path := tmp_path / "out.jsonl", JOB)) as results:
        results.add(0, {"id": 0})
        with pytest.raises(UsageError, match="Another job is writing"):
            ResultFile(path, JOB)
    for file, cause in (foreign, "another job. It"), (path, "differs in: the model"):
        with pytest.raises(UsageError, match=cause):
            ResultFile(file, {"the model": "b"})
    assert (foreign.read_text(), path.read_text()) == ("precious", '{"id": 0}\n')
    path.write_text("precious")
    with pytest.raises(UsageError, match="not this job's"):
        ResultFile(path, JOB)
    assert path.read_text() == "precious"


@settings(max_examples=40)
@given(st.sets(st.integers(0, 7)), st.permutations(range(8)), st.sets(st.integers(0, 8)), st.booleans())
def test_failed_rows_are_replaced_in_place_with_any_kills(tmp_path_factory, failed, order, kills, was_whole):
    path = tmp_path_factory.mktemp("results") / "out.jsonl"
    results = ResultFile(path, JOB)
    answered = {*range(8)} - ({3} if not was_whole else set())
    for index in answered:
        results.add(index, {"id": index, "error": "no"} if index in failed else {"id": index, "try": 1})
    assert results.reopen_failed() == len(failed & answered)
    due = failed | {*range(8)} - answered
    for index in filter(due.copy().__contains__, order):
        results.add(index, {"id": index, "try": 2})
        due.remove(index)
        if index in kills:
            results.close()
            (results := ResultFile(path, JOB)).reopen_failed()
        assert {index for index in range(8) if not results.has(index)} == due
    if 8 in kills:  # A command without --retry_failed keeps the new answers too.
        results.close()
        results = ResultFile(path, JOB)
    results.finish()
    assert list(results.lines()) == [{"id": n, "try": 1 if n in answered - failed else 2} for n in range(8)]
    with pytest.raises(UsageError, match="Another job is writing"):
        ResultFile(path, JOB)
    results.close()
