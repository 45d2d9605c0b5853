"""The one trainer, and pretraining on top of it."""
