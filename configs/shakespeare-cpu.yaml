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
  context: 64
  tied_head: false
train:
  max_steps: 260
  batch_tokens: 768
  eval_tokens: null  # the whole validation split
  sample_prompts: ["ROMEO:\n"]
