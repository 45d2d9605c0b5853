"""LoRA: training it, storing it, merging it, and many adapters in one batch."""
