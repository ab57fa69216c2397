"""Inference with models that give a class, a vector or a score."""
