"""Positions as angles: rotary and sinusoidal encodings."""

import math

import torch
from torch import Tensor

from gpt.model.shape import LinearScaling, Shape

Rotation = tuple[Tensor, Tensor]


def _frequencies(size: int, theta: float, device: torch.device) -> Tensor:
    # Computed on each call: a buffer would be rounded to 16 bits along with the weights.
    return 1.0 / theta ** (torch.arange(0, size, 2, device=device, dtype=torch.float32) / size)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """The fixed encoding of "Attention Is All You Need", to be added to the embeddings."""
    angles = positions[..., None] * _frequencies(width, 10_000.0, positions.device)
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(-2)


def rotary_frequencies(shape: Shape, device: torch.device, is_local: bool = False) -> Tensor:
    """`is_local` is for the layers with a sliding window."""
    if is_local and shape.local_rope_theta:
        return _frequencies(shape.head_size, shape.local_rope_theta, device)
    frequencies = _frequencies(shape.head_size, shape.rope_theta, device)
    if not (scaling := shape.rope_scaling):
        return frequencies
    if isinstance(scaling, LinearScaling):
        return frequencies / scaling.factor
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    unchanged = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, unchanged)


def rotation_at(
    positions: Tensor, shape: Shape, dtype: torch.dtype, is_local: bool = False
) -> Rotation:
    """The cosines and signed sines that `rotate` needs, as (batch, time, 1, head size)."""
    angles = positions[..., None, None] * rotary_frequencies(shape, positions.device, is_local)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)


def layer_rotations(positions: Tensor, shape: Shape, dtype: torch.dtype) -> list[Rotation]:
    """Each layer's, of which at most two differ."""
    are_local = [bool(window and shape.local_rope_theta) for window in shape.windows]
    rotations = {local: rotation_at(positions, shape, dtype, local) for local in set(are_local)}
    return [rotations[local] for local in are_local]


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair (x[i], x[i + half]) by its angle, so that q·k depends on distance alone."""
    cos, signed_sin = rotation
    return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, dims=-1), signed_sin)
