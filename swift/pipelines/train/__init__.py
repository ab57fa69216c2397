"""The one driver of every training command."""
