"""LoRA adapters: creating, reading, writing and merging them."""
