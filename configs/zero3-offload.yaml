# 1.4B parameters, with weights and optimizer in host memory: for a model that the GPUs cannot hold.
# Tokenizing takes 56 GB of disk.
run:
  dir: runs/zero3-offload
data:
  path: hf:HuggingFaceFW/fineweb-edu/sample-100BT  # ODC-By
  max_tokens: 28000000000
  val_fraction: 0.0005
model:
  layers: 24
  width: 2048
  context: 2048
  tied_head: false
train:
  batch_tokens: 1048576  # a large batch spreads the cost of the copies to and from the host
  max_steps: 26000
  activation_checkpointing: true
  checkpoint_every: 100
zero:
  stage: 3
  offload_optimizer: true
  offload_parameters: true
