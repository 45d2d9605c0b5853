"""Update rules for whole matrices. Each works on a stack of them: (matrices, rows, columns)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

State = dict[str, Tensor]
ADAM_EPS = 1e-10  # gradients of rare tokens' embeddings are far below the usual 1e-8


def flat(tensor: Tensor) -> Tensor:
    """One dimension for every shape, so that the compiler makes one kernel for all."""
    return tensor.view(-1).detach()


def _clipped(grads: Tensor, scale: Tensor) -> Tensor:
    return grads.mul_(scale).nan_to_num_()  # a scale of 0 must clear an overflow too


def nesterov(
    grads: Tensor, average: Tensor, scale: Tensor, momentum: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Updates the running `average` of the gradients. Returns it, and a look ahead of it."""
    grads = _clipped(grads, scale)
    return average.lerp_(grads, 1 - momentum), grads.lerp_(average, momentum).to(dtype)


def descend(weights: Tensor, direction: Tensor, rate: Tensor, decay: Tensor) -> tuple[Tensor]:
    return (weights.mul_(1 - decay).addcmul_(direction, rate, value=-1),)


class Arithmetic(NamedTuple):
    """The elementwise parts of an update. Compiled, each is one pass over memory."""

    nesterov: Callable[..., tuple[Tensor, Tensor]] = nesterov
    descend: Callable[..., tuple[Tensor]] = descend


class MatrixRule(Protocol):
    def state_shapes(self, rows: int, columns: int) -> dict[str, tuple[int, int]]:
        """What is kept between steps for one matrix."""

    def direction(
        self, grads: Tensor, state: State, step: int, scale: Tensor, arithmetic: Arithmetic
    ) -> Tensor:
        """What to subtract at a rate of 1, for `scale` times `grads`. Overwrites those."""


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value towards 1, with five Newton-Schulz steps in place of an SVD.

    The coefficients (Jordan et al., 2024) favour a steep rise near 0 over convergence: values end
    between about 0.7 and 1.2, which trains as well as exactly 1.
    """
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # keeps the Gram matrix small
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.mT if tall else x


@dataclass(frozen=True)
class Muon:
    """Momentum, orthogonalised: rare directions of the gradient move as far as dominant ones."""

    momentum: float
    dtype: torch.dtype

    def state_shapes(self, rows: int, columns: int) -> dict[str, tuple[int, int]]:
        return {"momentum": (rows, columns)}

    def direction(
        self, grads: Tensor, state: State, step: int, scale: Tensor, arithmetic: Arithmetic
    ) -> Tensor:
        average = flat(state["momentum"])
        _, ahead = arithmetic.nesterov(flat(grads), average, scale, self.momentum, self.dtype)
        # A tall matrix spreads its unit directions over more outputs.
        stretch = max(1, grads.size(1) / grads.size(2)) ** 0.5
        direction = orthogonalise(ahead.view_as(grads))
        return direction if stretch == 1 else direction.mul_(stretch)


@dataclass(frozen=True)
class GaLore:
    """Adam inside the gradient's leading subspace, so that its moments are small."""

    rank: int
    refresh_every: int
    betas: tuple[float, float]

    def state_shapes(self, rows: int, columns: int) -> dict[str, tuple[int, int]]:
        short, long = sorted((rows, columns))
        rank = min(self.rank, short)
        return {"basis": (short, rank), "mean": (rank, long), "square": (rank, long)}

    def direction(
        self, grads: Tensor, state: State, step: int, scale: Tensor, arithmetic: Arithmetic
    ) -> Tensor:
        tall, grads = grads.size(1) > grads.size(2), _clipped(grads, scale)
        grads = grads.mT if tall else grads
        basis, (beta1, beta2) = state["basis"], self.betas
        # The first gradients of a zero-initialised model are blank, so early on it looks again
        # at steps 1, 2, 4, 8 and so on.
        if step % self.refresh_every == 0 or (step < self.refresh_every and step.bit_count() == 1):
            leading = torch.linalg.svd(grads, full_matrices=False).U[..., : basis.size(2)]
            # An SVD's signs are arbitrary; fixed ones keep runs repeatable.
            basis.copy_(leading * leading.gather(1, leading.abs().argmax(1, keepdim=True)).sign())
        small = basis.mT @ grads
        mean = state["mean"].lerp_(small, 1 - beta1) / (1 - beta1**step)
        square = state["square"].lerp_(small.square(), 1 - beta2) / (1 - beta2**step)
        direction = basis @ (mean / (square.sqrt() + ADAM_EPS))
        return direction.mT if tall else direction
