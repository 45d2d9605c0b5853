"""One command that tests and measures Graft on the GPUs at hand, with no network."""
