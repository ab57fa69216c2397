"""`swift export --to_ollama` and `--to_gguf`."""
