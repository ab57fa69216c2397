"""Spreads requests over engines, watches each engine, and restarts one that fails."""
