"""The other programs, each driven as its own documentation shows."""
