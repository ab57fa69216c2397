"""Prompts, the engines that answer them, and the watch over those. Only `local` imports torch."""
