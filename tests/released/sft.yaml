task: qa
run: {dir: tuning}
model: {base: model}
data: {path: questions.jsonl}
lora: {rank: 2}
optimizer: {lr: 0.03}
train:
  {max_steps: 40, checkpoint_every: 20, batch_tokens: 512, precision: float32, sample_tokens: 0}
