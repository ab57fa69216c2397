"""Token weights for --loss_scale: numbers count three times as much as other text."""

import re

from swift.loss_scale import LossScale, loss_scale_map


class Numbers(LossScale):
    def get_loss_scale(self, context, **kwargs):
        pieces = re.split(r"(\d+)", context)
        return pieces, [3.0 if piece.isdigit() else 1.0 for piece in pieces]


loss_scale_map["numbers"] = Numbers
