from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift.config.errors import UsageError
from swift.llm.infer.batch.results import ResultFile, rouge, score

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


def test_scores():
    assert rouge("the cat sat down", "The cat lay down.") == pytest.approx(
        {"rouge-1": 75, "rouge-2": 100 / 3, "rouge-l": 75}
    )
    assert rouge("你好", "好你")["rouge-l"] == 50
    lines = [{"response": "a", "labels": "a"}, {"response": None, "labels": "b"}, {"response": "c", "labels": None}]
    assert score(lines, "acc") == {"acc": 0.5}
