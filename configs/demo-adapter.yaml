# The toy adapters of `graft demo`, which sets task, run.dir, data.path and model.base.
lora:
  rank: 16
optimizer:
  name: muon
  lr: 0.01
  momentum: 0.9
train:
  max_steps: 250
  batch_tokens: 1024
  log_every: 50
  eval_every: 250
  sample_tokens: 24
zero:
  stage: 0
