# The toy adapters of `graft demo`, which sets the task, the folders and the length.
lora:
  rank: 16
optimizer:
  name: muon
  lr: 0.01
  momentum: 0.9
train:
  batch_tokens: 1024
  log_every: 50
  eval_every: 200
  sample_tokens: 24
zero:
  stage: 0
