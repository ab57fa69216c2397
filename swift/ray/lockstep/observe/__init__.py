"""Collects facts about a rank, from a thread inside it and from a monitor on its node."""
