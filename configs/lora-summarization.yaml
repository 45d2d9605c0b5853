# A LoRA adapter that summarizes.
task: summarization
method: lora
run:
  dir: runs/adapters/summarization
model:
  base: HuggingFaceTB/SmolLM2-135M  # or a run folder of your own
data:
  path: hf:knkarthick/dialogsum  # CC BY-NC-SA 4.0: not for commercial use
