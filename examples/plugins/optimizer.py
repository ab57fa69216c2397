"""LoRA+: the second matrix of each adapter learns faster than the first. Use it with `--optimizer lora_plus`."""

import torch

from swift.optimizers import OptimizerCallback, optimizers_map


class LoraPlus(OptimizerCallback):
    def create_optimizer(self, model):
        rate = self.args.learning_rate
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        groups = [
            {"params": [weight for name, weight in trained.items() if "lora_B" not in name], "lr": rate},
            {"params": [weight for name, weight in trained.items() if "lora_B" in name], "lr": 8 * rate},
        ]
        return torch.optim.AdamW(groups, weight_decay=self.args.weight_decay)


optimizers_map["lora_plus"] = LoraPlus
