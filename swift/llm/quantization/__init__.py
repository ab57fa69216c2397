"""Quantizes a model's weights for an export, and measures what that costs."""
