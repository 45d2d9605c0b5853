"""The CPU or GPU at hand, and the fast paths on it."""
