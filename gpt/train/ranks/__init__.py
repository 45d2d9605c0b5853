"""The processes of a run, and how they agree, stop and fail."""
