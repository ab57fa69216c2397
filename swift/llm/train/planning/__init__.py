"""Turns the flags into a `Job`. This is the only part of training that sees the flags."""
