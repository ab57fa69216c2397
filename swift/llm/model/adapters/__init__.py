"""Creates, reads, writes and merges LoRA adapters."""
