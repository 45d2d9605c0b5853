"""Gradient accumulation: from a step's micro-batches to the gradients that DeepSpeed holds."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpt.data.batches import Batch
from gpt.device.cuda_graphs import CudaGraphs
from gpt.model.transformer import GPT
from gpt.train.objectives import Objective
from gpt.train.sizing.execution import Execution


def _loss_scale(engine: Any) -> float:
    return engine.optimizer.loss_scale if engine.fp16_enabled() else 1.0


class ShardedBackward:
    """Every pass goes through DeepSpeed, which sends gradients to their ranks as they come."""

    def __init__(self, engine: Any, objective: Objective) -> None:
        self.engine, self.objective = engine, objective

    def __call__(self, batch: Batch, weight: float, is_last: bool) -> Tensor:
        """Add `weight` times the batch's gradient to the step's. Returns its summed loss."""
        loss = self.objective.loss(self.engine, batch.to(self.engine.device))
        self.engine.backward(loss * weight, scale_wrt_gas=False)
        if not is_last:
            self.engine.step()  # only counts the pass
        return loss.detach()


class LocalBackward(ShardedBackward):
    """Below stage 2 each rank keeps whole gradients, so only the last pass needs to send any.

    The passes before it are summed in fp32, and added to its gradients as they appear.
    """

    def __init__(self, engine: Any, objective: Objective) -> None:
        super().__init__(engine, objective)
        self.parameters = parameters = [p for p in engine.module.parameters() if p.requires_grad]
        self.is_last = False
        self.sums: dict[int, Tensor] = {}
        self.zero = parameters[0].new_zeros(())
        for index, parameter in enumerate(parameters):
            parameter.register_hook(partial(self._add, index))

    def _add(self, index: int, grad: Tensor) -> Tensor:
        if index in self.sums:
            self.sums[index].add_(grad)
        else:
            self.sums[index] = grad.to(torch.float32, copy=True)
        return self.sums.pop(index).to(grad.dtype) if self.is_last else self.zero.expand_as(grad)

    def __call__(self, batch: Batch, weight: float, is_last: bool) -> Tensor:
        self.is_last = is_last
        if is_last:
            return super().__call__(batch, weight, is_last)
        loss = self.objective.loss(self.engine.module, batch.to(self.engine.device))
        torch.autograd.grad(loss * (weight * _loss_scale(self.engine)), self.parameters)
        return loss.detach()


class _GivenGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: tuple[Tensor, ...], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return weights[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


class FlatWeights(nn.Module):
    """An adapter as DeepSpeed sees it: one tensor a group, whose gradient is handed in.

    DeepSpeed spends a dozen launches on each tensor, and an adapter has hundreds of small ones.
    """

    def __init__(self, members: list[list[nn.Parameter]]) -> None:
        super().__init__()
        self.members = members
        self.weights = nn.ParameterList(map(nn.utils.parameters_to_vector, self.members))

    def share_memory_with_members(self) -> None:
        for flat, members in zip(self.weights, self.members, strict=True):
            nn.utils.vector_to_parameters(flat.detach(), members)

    def forward(self, gradient: Tensor) -> Tensor:
        parts = gradient.split([len(flat) for flat in self.weights])
        return _GivenGradients.apply(parts, *self.weights)


class FlatBackward(ShardedBackward):
    """An adapter's passes never touch DeepSpeed, and so each can be a CUDA graph."""

    def __init__(self, engine: Any, objective: Objective, model: GPT, execution: Execution) -> None:
        super().__init__(engine, objective)
        self.model, flat = model, engine.module
        flat.share_memory_with_members()
        self.parameters = [parameter for members in flat.members for parameter in members]
        self.gradient = flat.weights[0].new_empty(sum(map(len, flat.weights)))
        self.sum: Tensor | None = None
        self.graphs = None
        if execution.captured:
            self.graphs = CudaGraphs("the CUDA graph of a training pass", model.dtype, model.device)

    def _pass(self, batch: Batch, weight: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        loss = self.objective.loss(self.model, batch.with_tensors(tensors).to(weight.device))
        grads = torch.autograd.grad(loss * weight, self.parameters)
        return loss.detach(), torch.cat([grad.flatten() for grad in grads], out=self.gradient)

    def __call__(self, batch: Batch, weight: float, is_last: bool) -> Tensor:
        scaled = torch.full((), weight * _loss_scale(self.engine), device=self.engine.device)
        run, inputs = partial(self._pass, batch), [scaled, *batch.tensors]
        loss, gradient = self.graphs(run, inputs) if self.graphs else run(*inputs)
        if self.sum is not None:
            gradient = self.sum.add_(gradient)
        self.sum = None if is_last else gradient.to(torch.float32, copy=gradient is not self.sum)
        if is_last:
            handed_over = self.engine(gradient.to(self.gradient.dtype))
            self.engine.backward(handed_over, scale_wrt_gas=False)
        return loss
