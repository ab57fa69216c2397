"""What users read of the guard: the failure report and status.json."""
