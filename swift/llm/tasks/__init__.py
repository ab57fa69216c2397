"""One module for each task: what its rows hold, its loss, and its metrics."""
