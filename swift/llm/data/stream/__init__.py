"""`--streaming`: reads and tokenizes the rows a chunk at a time, while earlier chunks are trained on."""
