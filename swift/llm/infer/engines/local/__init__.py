"""The transformers backend: a small server that batches requests as they come and go."""
