"""This folder is put on vLLM's import path, so its modules import nothing of ours."""
