"""Builds prompts, runs the engines that answer them, and supervises those. Only `engines.local` imports torch."""
