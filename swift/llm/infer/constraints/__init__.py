"""Structured output: what a request demands of its answer, as a grammar that both backends enforce."""
