"""The base model and its life: data, training, checkpoints, generation and evaluation."""
