# From raw web text to a served model with three adapters, on one 12 GB RTX 3080 Ti.
dir: runs/3080ti
gpus: 1
vars:
  examples: 20000
  scored: 500
stages:
  base: pretrain --config 3080ti-164m run.dir={dir}/base
  hellaswag: eval {dir}/base --task hellaswag
  instruction: >
    sft --config lora-instruction model.base={dir}/base run.dir={dir}/adapters/instruction data.limit={examples}
  instruction-scores: >
    eval {dir}/base --task instruction --adapter {dir}/adapters/instruction --with-base
    --data {dir}/adapters/instruction/test.jsonl --limit {scored}
  summarization: >
    sft --config lora-summarization model.base={dir}/base run.dir={dir}/adapters/summarization data.limit={examples}
  summarization-scores: >
    eval {dir}/base --task summarization --adapter {dir}/adapters/summarization --with-base
    --data {dir}/adapters/summarization/test.jsonl --limit {scored}
  qa: >
    sft --config lora-qa model.base={dir}/base run.dir={dir}/adapters/qa data.limit={examples}
  qa-scores: >
    eval {dir}/base --task qa --adapter {dir}/adapters/qa --with-base
    --data {dir}/adapters/qa/test.jsonl --limit {scored}
  page: serve {dir}/base --adapters {dir}/adapters
