"""A step of transformers and peft at its leanest: no trainer, no mask, and a fused optimizer."""

from collections.abc import Sequence

import torch

from gpt.data.batches import Row
from gpt.device.hardware import DTYPES
from gpt.errors import GraftError
from gpt.export.huggingface import _sizes, stock_family
from gpt.model.shape import Shape
from gpt.train.sizing.workload import Workload


class StockTrainer:
    @staticmethod
    def can_build(shape: Shape) -> bool:
        try:
            return bool(stock_family(shape))
        except GraftError:
            return False

    def __init__(self, workload: Workload, precision: str) -> None:
        import peft
        import transformers

        shape, settings = workload.model.shape, workload.config
        sizes = {"vocab_size": shape.vocab_size, "tie_word_embeddings": shape.tied_head}
        config = transformers.AutoConfig.for_model(stock_family(shape), **_sizes(shape) | sizes)
        is_lora, self.dtype = workload.trainable < workload.parameters, DTYPES[precision]
        weights = self.dtype if is_lora else torch.float32  # whole models keep fp32 masters
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=weights)
        if settings.train.activation_checkpointing:
            model.gradient_checkpointing_enable()
        if is_lora:
            lora = settings.lora
            adapter = peft.LoraConfig(
                r=lora.rank,
                lora_dropout=lora.dropout,
                use_dora=lora.variant == "dora",
                target_modules="all-linear",
            )
            # In 16 bits, which spares it the casts of its default.
            model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
        self.model = model.to("cuda").train()
        self.trained = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, fused=True)
        self.casts = weights != self.dtype

    def step(self, passes: Sequence[Sequence[Row]]) -> None:
        for rows in filter(None, passes):
            ids = torch.tensor([row.tokens[:-1].tolist() for row in rows])
            ids = ids.to("cuda", non_blocking=True)
            with torch.autocast("cpu", self.dtype, enabled=self.casts):  # where they really are
                loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
