"""Giving a model its weights: a tensor at a time, in its dtype or compressed."""
