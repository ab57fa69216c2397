"""Fetches and decodes images and videos, and turns them into the model's tensors."""
