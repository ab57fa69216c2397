"""The backends that generate text: our own server over transformers, and vLLM."""
