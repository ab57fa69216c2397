"""The tasks of `--task_type`: classifiers, embedding models and rerankers."""
