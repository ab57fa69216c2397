from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from prefix_trees import grow, prefix_trees

from swift.llm.data.batching.loader import BatchLoader
from swift.llm.data.batching.micro_batch import collate, share_prefixes
from swift.llm.data.batching.shared_plan import SharedRows
from swift.llm.data.batching.step_plan import Capacity, RowFlops, RowOrder, assign_rows
from swift.llm.data.rows import Row
from swift.llm.data.store.row_store import RowStore, RowWriter

CAPACITIES = st.builds(
    Capacity, st.integers(1, 400), rows=st.none() | st.integers(1, 5), key_cost=st.sampled_from([1 / 16, 1 / 2, 2])
)
ROOMY = Capacity(10_000, key_cost=1 / 16)


def rows_of(sequences, per_row=1):
    return [Row(tuple(sequences[at : at + per_row]), f"rows:{at}") for at in range(0, len(sequences), per_row)]


def loader_of(rows, folder, capacity):
    with RowWriter(folder / "store") as writer:
        for row in rows:
            writer.append(row)
    return BatchLoader(RowStore(folder / "store"), RowOrder(len(rows), len(rows)), capacity, 0, 1, 0, lambda _: None)


@given(prefix_trees(24), st.integers(1, 3), st.integers(1, 6), CAPACITIES)
def test_every_row_runs_once_in_a_micro_batch_that_fits_as_it_is_collated(sequences, per_row, ranks, capacity):
    rows = rows_of(sequences, per_row)
    by_rank = SharedRows(rows, RowFlops()).assign(ranks, capacity)
    groups = [group for own in by_rank for group in own if group.rows]
    assert (len(by_rank), len({len(own) for own in by_rank})) == (ranks, 1)
    assert sorted(row for group in groups for row in group.rows) == list(range(len(rows)))
    for group in groups:
        members = [sequence for row in group.rows for sequence in rows[row].sequences]
        batch = share_prefixes(collate(members, padded=False), members)
        assert batch.input_ids.numel() == group.tokens - group.saved_tokens == group.computed_flops
        needed = group.tokens
        if group.shares(capacity):
            needed = max(batch.input_ids.numel(), len(batch.targets)) + capacity.key_cost * len(batch.paths.positions)
        assert needed <= (capacity.tokens if len(group.rows) > 1 else max(capacity.tokens, group.size(capacity)))
        assert len(group.rows) <= (capacity.rows or len(group.rows))


@given(prefix_trees(24), st.integers(1, 6))
def test_the_slowest_rank_is_no_slower_than_without_sharing(sequences, ranks):
    lengths = list(map(len, sequences))
    plain = max(sum(lengths[row] for batch in own for row in batch) for own in assign_rows(lengths, ranks, ROOMY))
    by_rank = SharedRows(rows_of(sequences), RowFlops()).assign(ranks, ROOMY)
    assert max(sum(group.computed_flops for group in own) for own in by_rank) <= plain


def test_rows_that_share_meet_on_one_rank_and_in_one_micro_batch():
    shared = SharedRows(rows_of(grow([(0, 0, 220)] * 4 + [(n % 4, 200, 20 + n) for n in range(12)])), RowFlops())
    for ranks, capacity in (4, ROOMY), (2, replace(ROOMY, tokens=400)), (1, replace(ROOMY, tokens=400)):
        groups = [sorted(group.rows) for own in shared.assign(ranks, capacity) for group in own]
        assert sorted(groups) == [list(range(first, 16, 4)) for first in range(4)]


def test_one_common_prefix_is_repeated_on_each_rank_for_balance():
    shared = SharedRows(rows_of(grow([(0, 0, 225)] + [(0, 200, 25)] * 7)), RowFlops())
    assert [[group.computed_flops for group in own] for own in shared.assign(2, ROOMY)] == [[300], [300]]


def test_a_step_that_saves_too_little_is_planned_as_without_sharing(tmp_path):
    loader = loader_of(rows_of(grow([(0, 0, 300)] * 5 + [(0, 20, 200)])), tmp_path, replace(ROOMY, tokens=700))
    ours, plain = (one.load(1) for one in (loader, replace(loader, capacity=Capacity(700))))
    assert (ours.shared_tokens, ours.flops) == (0, plain.flops)
    for batch, expected in zip(ours.micro_batches, plain.micro_batches, strict=True):
        assert (batch.rows.indices, batch.paths) == (expected.rows.indices, None)


def test_a_pair_that_fits_only_because_it_shares_is_sized_and_tried_so(tmp_path):
    sequences = grow([(0, 0, 400), (0, 390, 10), (0, 0, 230), (0, 0, 230)])
    loader = loader_of(rows_of(sequences, 2), tmp_path, replace(ROOMY, tokens=100))
    assert loader.largest_row() == (0, 410 + 800 // 16)
    assert [(batch.input_ids.numel(), batch.paths is None) for batch in loader.worst()] == [(460, True), (410, False)]
    step = loader.load(1)
    assert sorted(batch.input_ids.numel() for batch in step.micro_batches) == [410, 460]
    assert (step.shared_tokens, step.totals.tokens, step.flops) == (390, 1260, 870)
    assert np.array_equal(step.rows, [0, 1])
