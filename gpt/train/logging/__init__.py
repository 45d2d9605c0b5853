"""What a run records: metrics, its config and W&B."""
