# The whole of Graft at toy size, with no download. `graft demo` runs this.
dir: runs/demo
gpus: 1
vars:
  port: 7860
stages:
  data: toy-data --out {dir}
  base: pretrain --config demo-base run.dir={dir}/base data.path={dir}/data/python.jsonl
  instruction: >
    sft --config demo-adapter task=instruction train.max_steps=200 model.base={dir}/base
    data.path={dir}/data/instruction.jsonl run.dir={dir}/adapters/instruction
  summarization: >
    sft --config demo-adapter task=summarization train.max_steps=250 model.base={dir}/base
    data.path={dir}/data/summarization.jsonl run.dir={dir}/adapters/summarization
  qa: >
    sft --config demo-adapter task=qa train.max_steps=600 model.base={dir}/base
    data.path={dir}/data/qa.jsonl run.dir={dir}/adapters/qa
  instruction-scores: >
    eval {dir}/base --task instruction --adapter {dir}/adapters/instruction --with-base
    --data {dir}/adapters/instruction/test.jsonl --limit 48
  summarization-scores: >
    eval {dir}/base --task summarization --adapter {dir}/adapters/summarization --with-base
    --data {dir}/adapters/summarization/test.jsonl --limit 48
  qa-scores: >
    eval {dir}/base --task qa --adapter {dir}/adapters/qa --with-base
    --data {dir}/adapters/qa/test.jsonl --limit 48
  page: >
    serve {dir}/base --adapters {dir}/adapters --port {port} --browse
    --note "A toy: a tiny character model that knows three made-up tasks, like the examples below."
