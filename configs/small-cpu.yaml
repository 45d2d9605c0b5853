# A byte-pair model that two CPU cores train in minutes. Point data.path at any English text.
run:
  dir: runs/small-cpu
data:
  path: hf:HuggingFaceFW/fineweb-edu/sample-10BT  # ODC-By
  max_tokens: 25000000
model:
  layers: 4
  width: 128
  context: 128
  tied_head: false  # as in the 164m preset; it learns much faster than a tied one
train:
  batch_tokens: 2048
  max_steps: 500
  eval_tokens: 65536
  sample_prompts: ["The city is"]
