"""Fine-tuning: tasks, the chat template, LoRA adapters and talking through them."""
