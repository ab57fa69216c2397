from hypothesis import given
from hypothesis import strategies as st

from swift.llm.data.batching.step_plan import Capacity, RowOrder, assign_rows

LENGTHS = st.lists(st.integers(2, 500), min_size=1, max_size=40)
CAPACITIES = st.builds(Capacity, st.integers(1, 1000), st.booleans(), st.none() | st.integers(1, 5))


@given(st.integers(1, 50), st.integers(1, 20), st.integers(0, 2**40), st.sampled_from(["never", "once", "each_epoch"]))
def test_each_epoch_takes_every_row_once(rows, rows_per_step, seed, shuffle):
    order = RowOrder(rows, rows_per_step, seed, shuffle)
    for first in (1, order.steps_per_epoch + 1):
        steps = [order.rows_of(first + n).tolist() for n in range(order.steps_per_epoch)]
        assert sorted(row for step in steps for row in step) == list(range(rows))
        assert all(len(step) == rows_per_step for step in steps[:-1])


def test_the_order_follows_the_seed_and_the_epoch():
    def epochs(seed, shuffle):
        return [RowOrder(20, 20, seed, shuffle).rows_of(step).tolist() for step in (1, 2)]

    first, second = epochs(1, "each_epoch")
    assert list(range(20)) != first != second
    assert epochs(1, "once") == [first, first] != epochs(2, "once")


@given(LENGTHS, st.integers(1, 9), CAPACITIES)
def test_all_ranks_run_equally_many_passes_over_every_row_once(lengths, ranks, capacity):
    dealt = assign_rows(lengths, ranks, capacity)
    assert len(dealt) == ranks
    assert len({len(batches) for batches in dealt}) == 1
    assert sorted(row for batches in dealt for batch in batches for row in batch) == list(range(len(lengths)))
    for batch in (batch for batches in dealt for batch in batches if len(batch) > 1):
        sizes = [lengths[row] for row in batch]
        assert (len(sizes) * max(sizes) if capacity.padded else sum(sizes)) <= capacity.tokens
        assert len(batch) <= (capacity.rows or len(batch))


@given(LENGTHS, st.integers(1, 9), CAPACITIES)
def test_ranks_differ_by_at_most_one_row(lengths, ranks, capacity):
    loads = [
        sum(lengths[row] for batch in batches for row in batch) for batches in assign_rows(lengths, ranks, capacity)
    ]
    assert max(loads) - min(loads) <= max(lengths)
