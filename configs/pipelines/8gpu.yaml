# On eight GPUs: pretraining, a fully tuned chat model, and adapters on top of that.
dir: runs/8gpu
gpus: 8
vars:
  scored: 1000
stages:
  base: pretrain --config 8gpu-zero2 run.dir={dir}/base
  hellaswag: eval {dir}/base --task hellaswag
  chat: >
    sft --config sft-full model.base={dir}/base run.dir={dir}/chat
    data.path=hf:HuggingFaceTB/smol-smoltalk data.max_length=2048 train.batch_tokens=131072
  chat-scores: >
    eval {dir}/base --task instruction --versus {dir}/chat
    --data {dir}/chat/test.jsonl --limit {scored}
  qa: >
    sft --config lora-qa model.base={dir}/chat run.dir={dir}/adapters/qa train.batch_tokens=32768
  qa-scores: >
    eval {dir}/chat --task qa --adapter {dir}/adapters/qa --with-base
    --data {dir}/adapters/qa/test.jsonl --limit {scored}
  page: serve {dir}/chat --adapters {dir}/adapters
