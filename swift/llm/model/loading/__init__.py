"""Finds a model's files, and loads its config, tokenizer and weights."""
