"""Assigns stored rows to steps, ranks and micro-batches, and collates them into tensors."""
