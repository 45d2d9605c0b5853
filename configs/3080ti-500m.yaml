# 500M parameters at context 2,048 on one 12 GB RTX 3080 Ti.
run:
  dir: runs/3080ti-500m
data:
  path: hf:HuggingFaceFW/fineweb-edu/sample-10BT  # ODC-By
  val_fraction: 0.001
model:
  preset: 500m
train:
  batch_tokens: 524288
  max_steps: 19073  # 10 billion tokens, 20 a parameter
  activation_checkpointing: true  # weights, gradients and optimizer leave little room
  checkpoint_every: 50
  eval_every: 200
  sample_prompts: ["The capital of France is", "Plants need sunlight because"]
