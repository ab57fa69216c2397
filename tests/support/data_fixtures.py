import json
import textwrap
import uuid
from datetime import datetime
from itertools import count
from unittest.mock import patch

import pytest


@pytest.fixture
def write(tmp_path):
    def write(rows, name="chat.jsonl"):
        content = "".join(json.dumps(row) + "\n" for row in rows) if isinstance(rows, list) else rows
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write


@pytest.fixture
def prepare(tmp_path_factory):
    from rows import TOKENIZER, arguments

    from swift.llm.data.store.prepare import prepare_data
    from swift.llm.data.store.request import DataRequest
    from swift.llm.tasks.sft import Sft

    scratch, numbers = tmp_path_factory.mktemp("prepared"), count()

    def prepare(*dataset, max_length=512, tokenizer=TOKENIZER, now=None, limit=None, **flags):
        settings, folder = arguments(*dataset, **flags), scratch / str(next(numbers))
        request = DataRequest(settings, Sft(), tokenizer, max_length, folder, now or datetime.now(), limit=limit)
        return prepare_data(request)

    return prepare


@pytest.fixture
def plugin(tmp_path):
    """Writes a plug-in under a name of its own, and forgets its data sets afterwards."""
    from swift.dataset import DATASET_MAPPING

    def plugin(text):
        (path := tmp_path / f"plugin_{uuid.uuid4().hex}.py").write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    with patch.dict(DATASET_MAPPING):
        yield plugin
