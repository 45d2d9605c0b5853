"""Scores of a language model that need no generation."""
