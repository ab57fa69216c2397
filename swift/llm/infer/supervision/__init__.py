"""Spreads requests over engines, monitors each engine, and restarts one that fails."""
