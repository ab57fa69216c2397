"""The flags of `swift rlhf` and `swift rollout`."""
