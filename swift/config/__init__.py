"""Flags as frozen dataclasses, with their validation. No side effects."""
