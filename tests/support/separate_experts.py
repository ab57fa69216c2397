"""A model that ships its own code, as mixtures whose experts are separate modules do."""

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP


class SeparateExpertsConfig(Qwen3Config):
    model_type = "separate_experts"


class Switch(torch.nn.Module):
    """Each token takes one of many, so a short row leaves most of them unused."""

    def __init__(self, config):
        super().__init__()
        self.choose = torch.nn.Linear(config.hidden_size, 12, bias=False)
        self.branches = torch.nn.ModuleList(Qwen3MLP(config) for _ in range(12))

    def forward(self, hidden):
        weights, chosen = self.choose(hidden).softmax(-1).max(-1)
        output = torch.zeros_like(hidden)
        for index in chosen.unique().tolist():
            mine = chosen == index
            output[mine] = self.branches[index](hidden[mine]) * weights[mine, None]
        return output


class SeparateExperts(Qwen3ForCausalLM):
    config_class = SeparateExpertsConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Switch(config)
        self.post_init()
