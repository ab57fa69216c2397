"""Chooses the micro-batch size and the amount of gradient checkpointing that fit in memory."""
