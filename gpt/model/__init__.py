"""The transformer, its shapes, and how it is stored and imported."""
