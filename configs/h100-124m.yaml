# The default 124M model on one H100.
run:
  dir: runs/h100-124m
data:
  path: hf:HuggingFaceFW/fineweb/sample-10BT  # ODC-By
  max_tokens: 2600000000
  val_fraction: 0.002
model:
  preset: 124m
train:
  batch_tokens: 524288
  max_steps: 4768  # 2.5 billion tokens, 20 a parameter
  sample_prompts: ["The capital of France is"]
