"""Faster forms of attention, the output head and the layers. Each falls back to the plain form if it fails."""
