run: {dir: pretraining}
data: {path: shards}
model: {layers: 1, width: 16, heads: 2, ffn_width: 24, context: 64, pad_vocab_to: 1}
train:
  {max_steps: 40, checkpoint_every: 20, batch_tokens: 256, precision: float32, sample_tokens: 0}
