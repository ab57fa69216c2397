"""A rank's side of training on the model's own completions."""
