"""TRL's SFTTrainer on the tokens of a Graft recipe: `python -m ... ROWS BASE METHOD AT_ONCE OUT`.

A pass has AT_ONCE examples, and a step 8 or more. There is no gradient checkpointing, and the loss
is its chunked one, on answer tokens. Its packing needs FlashAttention, which a CPU does not have.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer


def main(rows: str, base: str, method: str, at_once: str, out: str) -> None:
    given = json.loads(Path(rows).read_text())
    is_half = given["dtype"] == "bfloat16"
    settings = SFTConfig(
        out,
        num_train_epochs=1,
        per_device_train_batch_size=int(at_once),
        gradient_accumulation_steps=max(1, 8 // int(at_once)),
        per_device_eval_batch_size=int(at_once),
        train_sampling_strategy="random" if at_once == "1" else "group_by_length",
        gradient_checkpointing=False,
        completion_only_loss=True,
        learning_rate=given["rate"],
        warmup_steps=5,
        bf16=is_half,
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": given["dtype"] if method == "lora" else "float32"},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(
        base,
        settings,
        train_dataset=Dataset.from_list(given["train"]),
        eval_dataset=Dataset.from_list(given["validation"]),
        peft_config=lora if method == "lora" else None,
    )
    seconds = trainer.train().metrics["train_runtime"]
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model(out)
    print(json.dumps({"loop_seconds": seconds, "val_loss": loss}))


if __name__ == "__main__":
    main(*sys.argv[1:])
