# Odd sizes, so that ZeRO's slices are padded and end in the middle of matrices.
data: {tokenizer: char, val_fraction: 0.02}
model: {layers: 3, width: 22, heads: 1, ffn_width: 37, context: 16, tied_head: false, pad_vocab_to: 1}
train:
  {max_steps: 8, batch_tokens: 112, log_every: 1, precision: float32, sample_tokens: 2, eval_tokens: 200}
optimizer: {clip: 0.5, embedding_lr: 0.05}
schedule: {warmup_steps: 2}
