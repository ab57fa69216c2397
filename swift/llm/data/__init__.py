"""Files -> conversations -> tokens and labels -> step plan -> micro-batches."""
