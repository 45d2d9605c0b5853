"""The DeepSpeed engine: its settings, one training step, and its state as whole tensors."""

import logging
import os
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpt.config import RunConfig
from gpt.data.batches import Batch
from gpt.model.transformer import GPT, Block
from gpt.train.groups import Group, adam_betas
from gpt.train.optimizer import Lookup, ShardedOptimizer
from gpt.train.world import World

BUCKET_ELEMENTS = 2**25
"""Gradients sent at once. DeepSpeed's default takes 1 to 2 GB whatever the model."""
LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class Execution:
    """How a step is carried out. None of this changes what is learned."""

    dtype: torch.dtype
    stage: int
    micro_tokens: int
    passes: int
    """Micro-batches that each rank accumulates in a step."""

    @property
    def accumulates_in_fp32(self) -> bool:
        """Summing many bf16 gradients loses the small ones. DeepSpeed offers fp32 from stage 1."""
        return self.dtype == torch.bfloat16 and self.passes > 1 and self.stage > 0


def bucket_elements(groups: list[Group]) -> int:
    elements = sum(group.elements for group in groups)
    return min(BUCKET_ELEMENTS, elements + elements % 2)  # DeepSpeed takes no odd size


def deepspeed_json(config: RunConfig, execution: Execution, groups: list[Group]) -> dict[str, Any]:
    zero, bucket = config.zero, bucket_elements(groups)
    on_host = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    sharding: dict[str, Any] = {
        "stage": execution.stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "stage3_prefetch_bucket_size": bucket,
        "stage3_max_live_parameters": 2 * bucket,
        "stage3_max_reuse_distance": bucket,
        "sub_group_size": 2**62,  # the groups are small already, and must stay whole
    }
    if zero.offload_optimizer:
        sharding["offload_optimizer"] = on_host
    if zero.offload_parameters:
        sharding["offload_param"] = on_host
    settings = {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed only counts samples with it
        "gradient_accumulation_steps": execution.passes,
        "gradient_clipping": config.optimizer.clip,
        "bf16": {"enabled": execution.dtype == torch.bfloat16},
        "fp16": {"enabled": execution.dtype == torch.float16},
        "zero_optimization": sharding,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # which would need a C++ compiler
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU at every step
    }
    if execution.accumulates_in_fp32:
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    return settings


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    logging.disable(logging.WARNING)  # it logs while it is being imported
    try:
        import deepspeed
    finally:
        logging.disable(logging.NOTSET)
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a C++ build, for CPU ranks
    return deepspeed


class TrainingEngine:
    def __init__(
        self, model: GPT, groups: list[Group], config: RunConfig, execution: Execution, world: World
    ) -> None:
        self.model, self.world = model, world
        deepspeed = import_deepspeed(world.device)
        stage = execution.stage
        if stage == 3:
            deepspeed.utils.set_z3_leaf_modules(model, [Block])  # one gather a block, not a layer
            # A block is released once its input has a gradient. Behind a frozen embedding there
            # would be none to wait for, and the first block would go before its backward pass.
            model.model.embed_tokens.register_forward_hook(lambda _, __, x: x.requires_grad_())
        parameters = dict(model.named_parameters())
        exact = {name: parameters[name].detach() for group in groups for name in group.names}
        self.optimizer = ShardedOptimizer(groups, parameters)
        settings = deepspeed_json(config, execution, groups)
        with redirect_stdout(None):  # it prints memory reports at any level of logging
            self.engine, *_ = deepspeed.initialize(
                model=model, optimizer=self.optimizer, config=settings
            )
        if stage == 3:
            masters = [[flat] for flat in self.engine.optimizer.fp32_partitioned_groups_flat]
        else:
            masters = [list(entry["params"]) for entry in self.optimizer.param_groups]
        self.optimizer.attach(masters, stage, world, adam_betas(config.optimizer))
        with torch.no_grad():
            for shard in self.optimizer.shards:
                shard.import_weights(exact.pop)

    def step(self, batches: Iterable[Batch], target_count: int, rate_factor: float) -> Tensor:
        """Learn from one global batch. Returns this rank's part of the mean loss, still on its
        device: nothing here waits for the GPU.
        """
        if not self.model.training:  # which visits every module
            self.engine.train()
        self.optimizer.rate_factor = rate_factor
        total = torch.zeros((), device=self.world.device)
        for batch in batches:
            # Dividing by the whole step's count gives each token the same weight, wherever it fell.
            loss = batch.loss(self.engine, self.world.device) / target_count
            # DeepSpeed averages over ranks, and we want their sum.
            self.engine.backward(loss * self.world.size, scale_wrt_gas=False)
            self.engine.step()  # acts after the last pass only
            total += loss.detach()
        return total

    @torch.no_grad()
    def summed_loss(self, batches: Iterable[Batch]) -> Tensor:
        """With dropout off."""
        self.engine.eval()
        total = torch.zeros((), device=self.world.device, dtype=torch.float64)
        for batch in batches:
            total += batch.loss(self.engine, self.world.device)
        return total

    def grad_norm(self) -> float | None:
        """The last step's, before clipping."""
        norm = self.engine.get_global_grad_norm()
        return None if norm is None else float(norm)

    @torch.no_grad()
    def export_tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Whole fp32 weights and optimizer state, on the leader's host. All ranks must call it."""
        weights: dict[str, Tensor] = {}
        state: dict[str, Tensor] = {}

        def keep(into: dict[str, Tensor], names: list[str], values: list[Tensor], key: str) -> None:
            if self.world.leads:
                for name, value in zip(names, values, strict=True):
                    into[name + key] = value.cpu()

        for shard in self.optimizer.shards:
            keep(weights, shard.group.names, shard.export_weights(), "")
            for key, values in shard.export_state():
                keep(state, shard.group.names, values, f":{key}")
        return weights, state

    def export_counters(self) -> dict[str, Any]:
        """The state that is not tensors. fp16 skips steps, so the optimizer counts its own."""
        scaler = self._loss_scaler()
        scale = {name: getattr(scaler, name) for name in LOSS_SCALER_FIELDS} if scaler else {}
        return {"optimizer_steps": self.optimizer.shards[0].steps, "loss_scaler": scale}

    @torch.no_grad()
    def import_state(self, lookup: Lookup, counters: dict[str, Any]) -> None:
        for shard in self.optimizer.shards:
            shard.import_state(lookup)
            shard.steps = counters["optimizer_steps"]
        if scaler := self._loss_scaler():
            for name, value in counters["loss_scaler"].items():
                setattr(scaler, name, value)

    def _loss_scaler(self) -> Any:
        if not self.engine.fp16_enabled():
            return None
        wrapper = self.engine.optimizer
        return wrapper.loss_scaler if self.engine.zero_optimization() else wrapper.loss_scale_config

    def close(self) -> None:
        self.engine.destroy()
