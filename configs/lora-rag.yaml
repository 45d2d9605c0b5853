# A LoRA adapter that answers from retrieved passages, cites one, or says that none answers.
task: rag
method: lora
run:
  dir: runs/adapters/rag
model:
  base: HuggingFaceTB/SmolLM2-135M  # or a run folder of your own
data:
  path: hf:rajpurkar/squad_v2  # CC BY-SA 4.0
  decline_share: 0.06  # questions about other passages are added to these
train:
  batch_tokens: 6144  # prompts are long, and a step reads the passages that they share once
