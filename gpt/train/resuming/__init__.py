"""Checkpoints, and what a run must keep in order to go on from one."""
