# Full fine-tuning of the model of the 3080ti-500m recipe, on the same 12 GB card.
task: instruction
method: full
run:
  dir: runs/3080ti-500m-full
model:
  base: runs/3080ti-500m
data:
  path: hf:HuggingFaceTB/smol-smoltalk  # Apache-2.0
  limit: 100000
  max_length: 2048
train:
  batch_tokens: 16384
  eval_every: 500
  checkpoint_every: 500
  activation_checkpointing: true
