"""QLoRA beside peft on bitsandbytes: the same base, first weights, steps and rates."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from adapters.config import SftConfig
from adapters.tuning.sft import fine_tune, fine_tuning_job, open_tuning
from benchmarks.common import SMOLLM, data, native_dtype, options, report
from gpt.data.batches import Row
from gpt.model.loading.compressed import import_bitsandbytes
from gpt.recipes import load_config
from gpt.storage.run_folder import read_metrics
from gpt.train.optim.schedule import rate_factor


def in_transformers(base: str | Path, dtype: str) -> Any:
    import_bitsandbytes()
    import transformers

    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(base, dtype=dtype, quantization_config=nf4, device_map="cpu")


def mean_loss(model: Any, rows: Sequence[Row]) -> float:
    """Its gradient is added up too, where gradients are on."""
    # In evaluation mode, bitsandbytes repacks its weights for a kernel with no backward pass.
    model.train()
    total, count = 0.0, sum(row.target_count for row in rows)
    for row in rows:
        tokens = torch.tensor(row.tokens.tolist())
        answer = tokens.where(torch.tensor(row.trained), -100)[1:]
        logits = model(tokens[None, :-1]).logits[0].float()
        loss = F.cross_entropy(logits, answer, reduction="sum") / count
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total


def validation_losses(config: SftConfig, stock_base: str | Path, dtype: str) -> dict[str, float]:
    """`stock_base` is the run's base for transformers."""
    import peft

    fine_tune(config)
    tuning, result = open_tuning(config), config.run.dir / "result"
    job, config = fine_tuning_job(tuning), tuning.config
    settings = peft.LoraConfig.from_pretrained(result)
    settings.base_model_name_or_path = None  # or peft warns that it has another name
    model = peft.get_peft_model(in_transformers(stock_base, dtype), settings)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for name, parameter in trained.items():
        if "lora_A" in name:
            parameter.data = job.weights[name.removeprefix("base_model.model.")].read()
    with torch.no_grad():
        untrained = mean_loss(model, job.feed.validation)
    optimizer = torch.optim.AdamW(trained.values(), betas=(0.9, 0.95), eps=1e-10, weight_decay=0)
    for step in range(job.steps):
        factor = rate_factor(config.schedule, step, job.steps)
        optimizer.param_groups[0]["lr"] = config.optimizer.lr * factor
        mean_loss(model, job.feed.rows(step))
        torch.nn.utils.clip_grad_norm_(trained.values(), config.optimizer.clip)
        optimizer.step()
        optimizer.zero_grad()
    loaded = peft.PeftModel.from_pretrained(in_transformers(stock_base, dtype), result)
    with torch.no_grad():
        return {
            "untrained": untrained,
            "Graft": read_metrics(config.run.dir)[-1]["val_loss"],
            "peft": mean_loss(model, job.feed.validation),
            "Graft's adapter in peft": mean_loss(loaded, job.feed.validation),
        }


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    given = parser.parse_args()
    examples = data("scitldr_train.jsonl.gz" if given.untuned else "dialogsum_train.jsonl")
    keys = [f"data.path={examples}", "data.limit=100", "data.split=[0.8,0.2,0]"]
    keys += ["model.quantize=nf4", "train.max_steps=16", "train.batch_tokens=512"]
    with tempfile.TemporaryDirectory() as folder:
        keys += [f"run.dir={folder}", "train.sample_tokens=0", *given.overrides]
        config = load_config(SftConfig, "lora-summarization", keys)
        losses = validation_losses(config, SMOLLM, native_dtype())
    report("qlora", [losses], given.untuned)


if __name__ == "__main__":
    main()
