# 500M parameters on eight GPUs:
#   deepspeed --num_gpus 8 launch/pretrain.py --config 8gpu-zero2
run:
  dir: runs/8gpu-zero2
data:
  path: hf:HuggingFaceFW/fineweb-edu/sample-10BT  # ODC-By
  val_fraction: 0.001
model:
  preset: 500m
train:
  batch_tokens: 524288  # over all ranks, so the run is the same on any number of them
  max_steps: 19073  # 10 billion tokens
  sample_prompts: ["The capital of France is"]
zero:
  stage: 2
