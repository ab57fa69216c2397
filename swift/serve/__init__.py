"""The OpenAI-compatible HTTP app."""
