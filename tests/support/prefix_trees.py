"""Random sequences that open alike."""

import numpy as np
from hypothesis import strategies as st

from swift.llm.data.rows import Sequence


def grow(branches, seed=0):
    """Each branch names an earlier sequence, how many of its tokens it takes, and how many new ones follow."""
    rng, sequences = np.random.default_rng(seed), []
    for parent, taken, own in branches:
        prefix = sequences[parent % len(sequences)].ids[:taken] if sequences else []
        ids = np.concatenate([prefix, rng.integers(9, 250, max(own, 2 - len(prefix)))]).astype(np.int32)
        trained = rng.random(len(ids)) < 0.3
        trained[[0, -1]] = False, True
        sequences.append(Sequence(ids, trained))
    return sequences


def prefix_trees(most=6):
    branch = st.tuples(st.integers(0, most), st.sampled_from([40, 0, 5, 16, 17, 30, 99]), st.integers(0, 40))
    branches = st.lists(branch, min_size=1, max_size=most).map(lambda rest: [(0, 0, 45), *rest])
    return st.builds(grow, branches, st.integers(0, 99))
