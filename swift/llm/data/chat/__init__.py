"""Turns a decoded row into a conversation, and that into tokens and labels through the model's chat template."""
