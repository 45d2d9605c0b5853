run:
  dir: tuning
  seed: 0
  change_rates: false
train:
  max_steps: 40
  epochs: 1.0
  batch_tokens: 512
  micro_batch: auto
  precision: float32
  compile: auto
  activation_checkpointing: false
  sampled_softmax: true
  log_every: 10
  eval_every: 100
  eval_tokens: 1048576
  patience: null
  checkpoint_every: 20
  keep_checkpoints: 2
  sample_prompts:
  - ''
  sample_tokens: 0
optimizer:
  name: adamw
  lr: 0.03
  embedding_lr: null
  head_lr: null
  vector_lr: null
  betas: null
  momentum: 0.95
  weight_decay: 0.0
  clip: 1.0
  galore_rank: 128
  galore_refresh_every: 200
schedule:
  name: hold
  warmup_steps: 5
  decay_fraction: 0.7
  final_fraction: 0.0
zero:
  stage: 1
  offload_optimizer: false
  offload_parameters: false
wandb:
  project: null
  entity: null
  offline: false
task: qa
method: lora
model:
  base: model
data:
  path:
  - questions.jsonl
  columns: {}
  limit: null
  split:
  - 0.85
  - 0.05
  - 0.1
  max_length: 1024
  decline_share: 0.1
lora:
  rank: 2
  alpha: 32.0
  dropout: 0.0
  variant: lora
