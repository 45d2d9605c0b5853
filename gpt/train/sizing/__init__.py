"""Fitting a run to its hardware, and `graft plan`."""
