"""The learning rate over a run."""

import math

from gpt.config import ScheduleConfig


def rate_factor(config: ScheduleConfig, step: int, total_steps: int) -> float:
    """The share of the peak rate at `step`, counted from 0."""
    warmup = min(1.0, (step + 1) / (config.warmup_steps + 1))
    if config.name == "cosine":
        progress = max(0, step - config.warmup_steps) / max(1, total_steps - config.warmup_steps)
        height = (1 + math.cos(math.pi * progress)) / 2
    else:
        height = min(1.0, (1 - step / total_steps) / config.decay_fraction)
    return warmup * (config.final_fraction + (1 - config.final_fraction) * height)
