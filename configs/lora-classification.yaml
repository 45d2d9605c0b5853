# A LoRA adapter that gives a text one of the labels in the data.
task: classification
method: lora
run:
  dir: runs/adapters/classification
model:
  base: HuggingFaceTB/SmolLM2-135M  # or a run folder of your own
data:
  path: hf:mteb/banking77  # CC BY 4.0
  split: [0.9, 0.05, 0.05]
train:
  epochs: 3
  batch_tokens: 1024
