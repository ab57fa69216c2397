"""GRPO's roles beside the trainer: the rollout engines, and the rewards."""
