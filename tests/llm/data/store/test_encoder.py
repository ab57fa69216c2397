"""How the encoder fits a row into max_length."""

import numpy as np
import pytest

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.rows import Row, Sequence
from swift.llm.data.store.encoder import Encoder


def test_a_row_with_several_roles_is_not_split():
    encoder = Encoder(None, None, None, None, max_length=4, truncation_strategy="split")
    text = Sequence(np.arange(8), np.ones(8, dtype=bool))
    assert len(encoder._fit(Row((text,), "rows:1", (0,)))) > 1
    with pytest.raises(BadRowError, match="split cannot cut a row of several texts"):
        encoder._fit(Row((text, text), "rows:1", (0, 1)))
