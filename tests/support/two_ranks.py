"""One pair of ranks for the classes named `TestTwoRanks` in all files, which run in a row on one pytest worker."""

import pytest

CLASS_NAME = "TestTwoRanks"
_RANKS, _USES = pytest.StashKey(), pytest.StashKey()
# Each job leaves its process groups behind, and their polling threads slow all later tests.
_TESTS_PER_PAIR = 30


def uses_them(nodeid):
    return f"::{CLASS_NAME}::" in nodeid


@pytest.fixture
def two_ranks(request, tiny_model, uneven_chats, tmp_path_factory):
    """Returns a function that gives `Jobs` on the shared ranks, by default for the tiny model and its chats."""
    from inspected_worker import InspectedWorker
    from jobs import Jobs, SharedRanks

    from swift.config.errors import SwiftError

    assert uses_them(request.node.nodeid), f"Put this test in a class named {CLASS_NAME}."
    stash = request.config.stash
    if _RANKS in stash and stash[_USES] >= _TESTS_PER_PAIR:
        _end(stash)
    if _RANKS in stash:
        try:
            stash[_RANKS].worker.ping()
        except SwiftError:
            _end(stash)
    if _RANKS not in stash:
        stash[_RANKS], stash[_USES] = SharedRanks(2, InspectedWorker), 0
    stash[_USES] += 1
    return lambda model=tiny_model, dataset=uneven_chats: Jobs(model, dataset, tmp_path_factory, stash[_RANKS])


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    if nextitem is None or not uses_them(nextitem.nodeid):
        _end(item.config.stash)


def pytest_sessionfinish(session):
    _end(session.config.stash)


def _end(stash):
    if _RANKS in stash:
        stash[_RANKS].close()
        del stash[_RANKS]
