# A LoRA adapter that answers a question from a passage.
task: qa
method: lora
run:
  dir: runs/adapters/qa
model:
  base: HuggingFaceTB/SmolLM2-135M  # or a run folder of your own
data:
  path: hf:rajpurkar/squad_v2  # CC BY-SA 4.0
