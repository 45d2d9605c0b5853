# The toy base of `graft demo`, which sets run.dir and data.path.
data:
  tokenizer: char
  val_fraction: 0.03
model:
  layers: 2
  width: 96
  heads: 4
  context: 160
  rope_theta: 1000
  tied_head: false
train:
  max_steps: 250
  batch_tokens: 1280
  log_every: 50
  sample_prompts: ["The function "]
optimizer:
  embedding_lr: 0.08  # a character is seen thousands of times more often than a word
  lr: 0.028
schedule:
  warmup_steps: 0
zero:
  stage: 0
