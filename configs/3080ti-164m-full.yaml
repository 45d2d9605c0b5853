# Full fine-tuning of the model of the 3080ti-164m recipe, on the same 12 GB card.
task: instruction
method: full
run:
  dir: runs/3080ti-164m-full
model:
  base: runs/3080ti-164m
data:
  path: hf:HuggingFaceTB/smol-smoltalk  # Apache-2.0
  limit: 100000
  max_length: 2048
train:
  batch_tokens: 16384
  eval_every: 500
  checkpoint_every: 500
