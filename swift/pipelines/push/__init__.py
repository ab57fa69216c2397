"""`--push_to_hub`, for exports and for training."""
