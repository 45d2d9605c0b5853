task: qa
lora: {rank: 3}
data: {limit: 60}
train: {max_steps: 6, batch_tokens: 500, log_every: 1, precision: float32, sample_tokens: 2}
optimizer: {clip: 0.5}
