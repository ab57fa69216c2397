"""Splits each micro-batch's tokens over several ranks, as in DeepSpeed-Ulysses (arXiv 2309.14509)."""
