# QLoRA: an adapter for a 7B chat model on one 12 GB card, such as a 3080 Ti.
task: instruction
method: lora
run:
  dir: runs/adapters/qlora-7b
model:
  base: Qwen/Qwen2.5-7B-Instruct  # Apache-2.0; an 8B model fits too
  quantize: nf4
data:
  path: hf:HuggingFaceTB/smol-smoltalk  # Apache-2.0
  limit: 10000
  max_length: 4096
train:
  batch_tokens: 16384
  activation_checkpointing: true
  eval_tokens: 131072
