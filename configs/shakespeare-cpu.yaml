# A character model of Tiny Shakespeare that two CPU cores train in under a minute.
run:
  dir: runs/shakespeare-cpu
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  tokenizer: char
  val_fraction: 0.1
model:
  layers: 2
  width: 128
  heads: 4
  kv_heads: 2
  ffn_width: 256
  context: 64
  rope_theta: 100  # the usual 10,000 spends most frequencies on distances past this context
  tied_head: false
train:
  max_steps: 260
  batch_tokens: 768
  eval_tokens: null  # the whole validation split
  sample_prompts: ["ROMEO:\n"]
optimizer:
  lr: 0.028
  embedding_lr: 0.08  # a character is seen thousands of times more often than a word
  head_lr: 0.011
  vector_lr: 0.03
  momentum: 0.92
  weight_decay: 0
schedule:
  warmup_steps: 0
  decay_fraction: 0.6
zero:
  stage: 0  # there is nothing here worth sharding
