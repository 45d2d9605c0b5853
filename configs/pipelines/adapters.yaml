# Three adapters on a downloaded base, scored beside it and then served.
dir: runs/smollm2
vars:
  base: HuggingFaceTB/SmolLM2-135M
  examples: 20000
  scored: 200
stages:
  instruction: >
    sft --config lora-instruction model.base={base} run.dir={dir}/adapters/instruction data.limit={examples}
  instruction-scores: >
    eval {base} --task instruction --adapter {dir}/adapters/instruction --with-base
    --data {dir}/adapters/instruction/test.jsonl --limit {scored}
  summarization: >
    sft --config lora-summarization model.base={base} run.dir={dir}/adapters/summarization data.limit={examples}
  summarization-scores: >
    eval {base} --task summarization --adapter {dir}/adapters/summarization --with-base
    --data {dir}/adapters/summarization/test.jsonl --limit {scored}
  qa: >
    sft --config lora-qa model.base={base} run.dir={dir}/adapters/qa data.limit={examples}
  qa-scores: >
    eval {base} --task qa --adapter {dir}/adapters/qa --with-base
    --data {dir}/adapters/qa/test.jsonl --limit {scored}
  page: serve {base} --adapters {dir}/adapters
