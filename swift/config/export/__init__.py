"""The flags of `swift export`."""
