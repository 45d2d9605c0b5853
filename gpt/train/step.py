"""One training step on the DeepSpeed engine, and the engine's state as whole tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gpt.config import RunConfig
from gpt.data.batches import Batch
from gpt.model.loading.lazy import held_weights, materialise
from gpt.model.transformer import Block
from gpt.storage.tensors import TensorStream
from gpt.train.backward import FlatBackward, FlatWeights, LocalBackward, ShardedBackward
from gpt.train.compiling import CompiledBlocks, compile_arithmetic, compile_loss
from gpt.train.job import Job
from gpt.train.optim.groups import Group
from gpt.train.optim.optimizer import Lookup, ShardedOptimizer
from gpt.train.optim.rules import Muon
from gpt.train.ranks.world import World
from gpt.train.sizing.execution import Execution
from gpt.train.zero import (
    choose_accelerator,
    deepspeed_json,
    import_deepspeed,
    norm_of,
    parameter_sharder,
    start_deepspeed,
    use_one_norm,
)

LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class TrainingEngine:
    def __init__(
        self, job: Job, groups: list[Group], config: RunConfig, execution: Execution, world: World
    ) -> None:
        self.model = model = job.model
        self.objective, self.execution, self.world = job.objective, execution, world
        stage, settings = execution.stage, deepspeed_json(config, execution, groups, world)
        self.blocks = CompiledBlocks(model, execution, world.device) if execution.compiled else None
        choose_accelerator(settings, world)
        weights = held_weights(model) | job.weights
        shard = parameter_sharder(settings, world) if stage == 3 else None
        materialise(model, weights, execution.dtype, world.device, shard)
        members = [[model.get_parameter(name) for name in group.names] for group in groups]
        flat = FlatWeights(members) if execution.flat else None
        self.optimizer = ShardedOptimizer(
            groups, [[weight] for weight in flat.weights] if flat else members, config.optimizer
        )
        if execution.compiled:
            self._compile(config, groups)
        if stage == 3:  # one gather a block, not a layer
            import_deepspeed(world.device).utils.set_z3_leaf_modules(model, [Block])
        if stage == 3 or execution.compiled:
            # Behind a frozen embedding the first block's input has no gradient. It would be
            # compiled apart, and ZeRO-3 would release it before its backward pass.
            model.model.embed_tokens.register_forward_hook(lambda _, __, x: x.requires_grad_())
        self.engine = start_deepspeed(flat or model, self.optimizer, settings, world)
        self._attach_optimizer(lambda name: weights[name].read().float())
        self.backward = ShardedBackward(self.engine, job.objective)
        if flat:
            self.backward = FlatBackward(self.engine, job.objective, model, execution)
        elif execution.zero_passes < execution.passes:
            self.backward = LocalBackward(self.engine, job.objective)

    def _compile(self, config: RunConfig, groups: list[Group]) -> None:
        device, rules = self.world.device, [group.rule for group in groups]
        compile_loss(self.model, self.execution, device)
        muon = next((rule for rule in rules if isinstance(rule, Muon)), None)
        if muon and not config.zero.offload_optimizer:  # AdamW is one fused kernel as it is
            self.optimizer.arithmetic = compile_arithmetic(muon.momentum, muon.dtype, device)

    @torch.no_grad()
    def _attach_optimizer(self, exact_weights: Lookup) -> None:
        stage = self.execution.stage
        if stage == 3:
            masters = [[flat] for flat in self.engine.optimizer.fp32_partitioned_groups_flat]
        else:
            masters = [list(entry["params"]) for entry in self.optimizer.param_groups]

        def whole_norm() -> Tensor:
            return norm_of(master.grad for group in masters for master in group)

        norm = use_one_norm(self.engine, self.world) if stage else whole_norm
        self.optimizer.attach(masters, stage, self.world, norm)
        for shard in self.optimizer.shards:
            shard.import_weights(exact_weights)

    def step(self, batches: Iterable[Batch], target_count: int, rate_factor: float) -> Tensor:
        """Learn from one global batch. Returns this rank's part of the mean loss, still on its
        device, so that the host can queue the next step meanwhile.
        """
        if not self.model.training:  # which visits every module
            self.model.train()
        self.optimizer.rate_factor, self.optimizer.grad_norm = rate_factor, None
        # Dividing by the whole step's count gives each token the same weight, wherever it fell.
        # DeepSpeed averages over ranks, and we want their sum.
        weight = self.world.size / target_count
        total = torch.zeros((), device=self.world.device)
        for number, batch in enumerate(batches, 1):  # gradient accumulation
            if self.blocks:
                self.blocks.check(batch)
            total += self.backward(batch, weight, is_last=number == self.execution.passes)
        self.engine.step()
        return total / target_count

    @torch.no_grad()
    def summed_loss(self, batches: Iterable[Batch]) -> Tensor:
        """With dropout off."""
        self.model.eval()
        model = self.model if self.execution.flat else self.engine
        total = torch.zeros((), device=self.world.device, dtype=torch.float64)
        for batch in batches:
            total += self.objective.loss(model, batch.to(self.world.device))
        return total

    def grad_norm(self) -> float | None:
        """The last step's, before clipping; None if DeepSpeed skipped that step."""
        norm = self.optimizer.grad_norm
        return None if norm is None else float(norm)

    def export_weights(self, stored_name: Callable[[str], str]) -> TensorStream:
        """The whole fp32 weights, gathered a group at a time. All ranks must go through them."""
        shards = self.optimizer.shards
        names = [stored_name(name) for shard in shards for name in shard.group.names]
        shapes = (shape for shard in shards for shape in shard.group.shapes)
        values = (value for shard in shards for value in shard.export_weights())
        return TensorStream(dict(zip(names, shapes, strict=True)), zip(names, values, strict=True))

    def export_state(self) -> TensorStream:
        """Likewise, the optimizer's state."""
        shards = self.optimizer.shards
        shapes = {name: shape for shard in shards for name, shape in shard.state_shapes().items()}
        values = (value for shard in shards for value in shard.export_state())
        return TensorStream(shapes, zip(shapes, values, strict=True))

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
        return self.engine.optimizer.loss_scaler if self.engine.fp16_enabled() else None

    def close(self) -> None:
        self.engine.destroy()
