run:
  dir: pretraining
  seed: 0
  change_rates: false
train:
  max_steps: 40
  epochs: 1.0
  batch_tokens: 256
  micro_batch: auto
  precision: float32
  compile: auto
  activation_checkpointing: false
  sampled_softmax: true
  log_every: 10
  eval_every: 500
  eval_tokens: 1048576
  patience: null
  checkpoint_every: 20
  keep_checkpoints: 2
  sample_prompts:
  - ''
  sample_tokens: 0
optimizer:
  name: muon
  lr: null
  embedding_lr: null
  head_lr: null
  vector_lr: null
  betas: null
  momentum: 0.95
  weight_decay: 0.05
  clip: 1.0
  galore_rank: 128
  galore_refresh_every: 200
schedule:
  name: hold
  warmup_steps: 20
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
model:
  layers: 1
  width: 16
  heads: 2
  kv_heads: null
  head_size: null
  ffn_width: 24
  context: 64
  vocab_size: 98
  pad_vocab_to: 1
  positions: rotary
  rope_theta: 10000.0
  rope_scaling: null
  norm: rms
  norm_eps: 1.0e-06
  ffn: swiglu
  qk_norm: true
  qkv_bias: false
  bias: false
  tied_head: true
  dropout: 0.0
  init: identity
  preset: null
  base: null
data:
  path:
  - shards
  weights: null
  tokenizer: null
  column: null
  val_fraction: 0.01
  max_tokens: null
  limit: null
