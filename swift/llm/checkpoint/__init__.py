"""Checkpoints and run folders: their format, and how they are written, found and read."""
