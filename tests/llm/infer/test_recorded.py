"""What a checkpoint's args.json settles, and what a flag overrules."""

import json

import pytest

from swift import InferArguments
from swift.llm.infer.trained import Adapter
from swift.pipelines.recorded_flags import with_recorded


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("use_chat_template", True, False),
        ("bnb_4bit_quant_type", "nf4", "fp4"),
        ("bnb_4bit_use_double_quant", True, False),
    ],
)
def test_a_flag_overrules_training_even_with_the_usual_value(tmp_path, name, usual, other):
    def settled(recorded, **given):
        (tmp_path / "args.json").write_text(json.dumps({"model": "a/b", **recorded}))
        return getattr(with_recorded(InferArguments(adapters=[str(tmp_path)], **given), Adapter(None, tmp_path)), name)

    assert [settled({}), settled({name: other}), settled({name: other}, **{name: usual})] == [usual, other, usual]
