"""ms-swift's grounding rows are refused, and rows that only resemble them are not."""

import json

import pytest
from rows import arguments, trained
from test_formats import as_table
from toy_models import chat

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import ParseOptions, parse_conversation
from swift.llm.data.store.inputs import check_files
from swift.llm.tasks.sft import Sft

OBJECTS = {"ref": ["cat"], "bbox": [[1, 2, 3, 4]]}
NAMED = '<ref-object> and <bbox> .* "objects" column. Write each name and box'


def test_a_grounding_row_is_refused_by_name(write, prepare):
    row = chat("Find <ref-object>", "<bbox>", objects=OBJECTS)
    table = as_table([("Where?", "<bbox>", json.dumps(OBJECTS))], ("query", "response", "Objects"))
    for path in write([row]), write(table, "a.csv"):
        with pytest.raises(UsageError, match=NAMED):
            check_files(arguments(path), Sft())
        with pytest.raises(UsageError, match=NAMED):
            prepare(path)
    with pytest.raises(BadRowError, match=NAMED):
        parse_conversation(chat("Find <ref-object>", objects=OBJECTS), options=ParseOptions(needs_answer=False))


def test_the_tags_or_the_column_alone_are_ordinary(write, prepare):
    rows = [chat("Q", "A", objects=OBJECTS), chat("Q", "<bbox>"), chat("Q", "<ref-object>", objects="{}")]
    answers = [trained(row) for row in prepare(write(rows), strict=True).train]
    assert answers == [[f"{answer}<|im_end|>"] for answer in ("A", "<bbox>", "<ref-object>")]
