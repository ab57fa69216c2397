"""A stand-in on CPUs for torch's variable-length attention."""

import torch


def dense_varlen(query, key, value, starts, key_starts, _, longest, *, scale, window_size, enable_gqa=False):
    """What torch documents for its variable-length kernel, which runs only on GPUs."""
    place, key_place = torch.arange(len(query)), torch.arange(len(key))
    row, key_row = torch.bucketize(place, starts, right=True), torch.bucketize(key_place, key_starts, right=True)
    # A row's last query is aligned with its last key.
    distance = (place - starts[row])[:, None] - (key_place - key_starts[key_row])
    mask = (
        (row[:, None] == key_row) & (distance >= 0) & (distance <= (window_size[0] if window_size[0] >= 0 else longest))
    )
    heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True).transpose(
        0, 1
    )
