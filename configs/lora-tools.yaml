# A LoRA adapter that calls tools. Add chats with tool calls to data.path for more than arithmetic.
task: tools
method: lora
run:
  dir: runs/adapters/tools
model:
  base: HuggingFaceTB/SmolLM2-135M  # or a run folder of your own
data:
  path: hf:openai/gsm8k/main  # MIT
