"""No compiled code, captured graph or special kernel is used before it has matched the plain path.

Compilers and kernels differ from card to card and from release to release, and a wrong one gives
wrong numbers, not an error. So each is compared on its first use, on the machine that will run it.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Trial = Callable[[], Sequence[Tensor]]
"""Gives a value, and then its gradients or whatever else it has changed."""
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.int8: 0.15}
"""Relative errors that another order of rounding stays well below."""
logger = logging.getLogger(__name__)


@contextmanager
def _same_random_numbers(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        yield


def _largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors, sizes = [], []
    for ours, plain in zip(found, expected, strict=True):
        counted = plain.isfinite()  # fp16 overflows while its loss scale is being found
        errors.append((ours.float() - plain).where(counted, 0).norm())
        sizes.append(plain.float().where(counted, 0).norm())
    size = torch.stack(sizes).clamp(min=1e-30)
    if len(size) > 2:  # some gradients are zero but for rounding, and are measured against the rest
        size[1:] += size[1:].max() / 20
    return float((torch.stack(errors) / size).max())


def matches_plain(
    name: str, fast: Trial, plain: Trial, dtype: torch.dtype, device: torch.device
) -> bool:
    """Whether `fast` gives what `plain` gives. If not, one line says so."""
    with _same_random_numbers(device):
        expected = plain()
    try:
        with _same_random_numbers(device):
            error = _largest_error(fast(), expected)
        if error <= TOLERANCES[dtype]:
            return True
        problem = f"differs from the plain path by {error:.1%}"
    except Exception as failure:  # a compiler raises errors of many kinds
        problem = f"failed ({type(failure).__name__}: {' '.join(str(failure).split()):.200})"
    return fall_back(name, problem)


def fall_back(name: str, problem: str) -> bool:
    logger.warning("%s %s; running without it, which is slower", name, problem)
    return False


def with_gradients(output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """A trial's `output`, and its gradients along a random direction."""
    direction = torch.randn(output.shape, dtype=output.dtype, device=output.device)
    return [output.detach(), *torch.autograd.grad(output, inputs, direction)]


@torch.no_grad()  # as it will be called, or other code would be compiled then
def compile_checked(
    name: str, function: Callable[..., Any], plain: Callable[..., Any], *trial: Any
) -> Callable[..., Any]:
    """`function` compiled for all sizes, or `plain` if their results on `trial` differ."""
    fast, tensors = torch.compile(function, dynamic=True), [x for x in trial if torch.is_tensor(x)]

    def on_copies(run: Callable[..., Any]) -> Trial:
        return lambda: run(*(x.clone() if torch.is_tensor(x) else x for x in trial))

    coarsest = max((x.dtype for x in tensors if x.is_floating_point()), key=TOLERANCES.__getitem__)
    is_right = matches_plain(name, on_copies(fast), on_copies(plain), coarsest, tensors[0].device)
    return fast if is_right else plain
