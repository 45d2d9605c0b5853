"""Fine-tuning: examples, their splits, and the job."""
