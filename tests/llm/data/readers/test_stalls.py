"""Reading that is watched for stalls."""

import threading
import time

import pytest

from swift.config.errors import SwiftError
from swift.llm.data.readers.stalls import ReadingActivity, each_watched

pytestmark = pytest.mark.timeout(20)


@pytest.mark.parametrize("count", [0, 63, 64, 200])
def test_an_error_comes_after_the_items_before_it(count):
    def items():
        yield from range(count)
        raise KeyError

    seen = []
    with pytest.raises(KeyError):
        seen.extend(each_watched(items(), ReadingActivity(), 10))
    assert seen == list(each_watched(iter(range(count)), ReadingActivity(), 10)) == list(range(count))


def test_slow_items_are_progress_and_a_stall_is_named_and_read_no_further():
    released, read = threading.Event(), []

    def items():
        for number in range(20):
            released.wait(10 if number == 8 else 0.1)
            read.append(number)
            yield number

    with pytest.raises(SwiftError, match=r"Reading a\.jsonl has made no progress for 0\.6 s"):
        list(each_watched(items(), ReadingActivity("a.jsonl"), 0.6))
    assert read == list(range(8))
    released.set()
    time.sleep(0.3)
    assert read == list(range(9))
