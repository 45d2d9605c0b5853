# 164M parameters at context 2,048 on one 12 GB RTX 3080 Ti. Tokenizing takes 20 GB of disk.
run:
  dir: runs/3080ti-164m
data:
  path: hf:HuggingFaceFW/fineweb-edu/sample-10BT  # ODC-By
  val_fraction: 0.001
model:
  preset: 164m
train:
  batch_tokens: 262144
  max_steps: 45776  # 12 billion tokens, a little over one pass
  checkpoint_every: 200  # what a power cut can cost
  sample_prompts: ["The capital of France is", "Plants need sunlight because"]
