# The 11M character model on Tiny Shakespeare, for any GPU.
run:
  dir: runs/shakespeare-gpu
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  tokenizer: char
  val_fraction: 0.1
model:
  preset: character
train:
  batch_tokens: 16384
  max_steps: 1500  # 25 passes; if it overfits, the best evaluation is still the result
  eval_every: 100
  sample_prompts: ["ROMEO:\n"]
  sample_tokens: 200
optimizer:
  embedding_lr: 0.08  # a character is seen thousands of times more often than a word
