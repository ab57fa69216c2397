"""Batch inference: rows as questions, the result file, and metrics."""
