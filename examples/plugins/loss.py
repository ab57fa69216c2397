"""Two losses for --loss_type: one from the targets' log-probabilities, and one from the logits."""

from swift.loss import BaseLoss, loss_map


class Focal(BaseLoss):
    """Tokens that the model already predicts well count for less."""

    def __call__(self, tokens):
        return -((1 - tokens.logprobs.exp()) ** 2) * tokens.logprobs


class Smoothed(BaseLoss):
    """Label smoothing of 0.1, and a z-loss that keeps the logits small."""

    needs_logits = True

    def __call__(self, tokens):
        normalizer = tokens.logits.logsumexp(-1)
        uniform = normalizer - tokens.logits.mean(-1)
        return -0.9 * tokens.logprobs + 0.1 * uniform + 1e-4 * normalizer**2


loss_map["focal"] = Focal
loss_map["smoothed"] = Smoothed
