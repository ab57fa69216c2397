"""Loading a model, adapting it, and computing its loss."""
