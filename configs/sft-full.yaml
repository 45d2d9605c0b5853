# Fine-tuning every weight, which gives a new model instead of an adapter.
task: instruction
method: full
run:
  dir: runs/sft-full
model:
  base: HuggingFaceTB/SmolLM2-135M  # or a run folder of your own
data:
  path: hf:databricks/databricks-dolly-15k  # CC BY-SA 3.0
