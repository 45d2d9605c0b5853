# A LoRA adapter that follows instructions.
task: instruction
method: lora
run:
  dir: runs/adapters/instruction
model:
  base: HuggingFaceTB/SmolLM2-135M  # or a run folder of your own
data:
  path: hf:databricks/databricks-dolly-15k  # CC BY-SA 3.0
