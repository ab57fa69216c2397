"""The driver's records of a run: its log, its trackers and its checkpoints."""
