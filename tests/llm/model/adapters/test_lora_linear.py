import copy

import peft
import pytest
import torch

from swift.llm.model.adapters import lora_linear
from swift.llm.model.adapters.lora import adapt


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_outputs_and_gradients_equal_pefts_under_the_same_mask(monkeypatch, bias, rate):
    torch.manual_seed(0)
    base, config = (
        torch.nn.Sequential(torch.nn.Linear(6, 9, bias)),
        {"target_modules": ["0"], "init_lora_weights": False},
    )
    theirs = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, **config))
    ours = adapt(base, peft.LoraConfig(r=2, **config), rate)
    ours.load_state_dict(theirs.state_dict())
    x, dropped = torch.randn(2, 5, 6, requires_grad=True), lora_linear.dropped_places(60, rate)
    monkeypatch.setattr(lora_linear, "dropped_places", lambda *_: dropped)
    mask = torch.ones(60).index_fill(0, dropped, 0).view(x.shape) / (1 - rate)
    theirs.base_model.model[0].lora_dropout["default"].register_forward_hook(lambda _, __, kept: kept * mask)

    def results(model):
        output = model(x).mul_(2)
        return output, *torch.autograd.grad(
            output.sin().sum(), [x, *(p for p in model.parameters() if p.requires_grad)]
        )

    assert isinstance(ours.base_model.model[0], lora_linear.LoraLinear)
    torch.testing.assert_close(results(ours), results(theirs))


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_each_place_is_dropped_at_the_rate_and_by_itself(rate):
    torch.manual_seed(0)
    masks = torch.stack([torch.zeros(50).index_fill(0, lora_linear.dropped_places(50, rate), 1) for _ in range(4000)])
    assert masks.mean(0).tolist() == pytest.approx([rate] * 50, abs=4 * (rate * (1 - rate) / 4000) ** 0.5)
    assert (masks[:, 1:] * masks[:, :-1]).mean() == pytest.approx(rate**2, rel=0.15)
