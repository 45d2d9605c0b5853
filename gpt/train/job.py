"""What the trainer is given. Pretraining, full fine-tuning and LoRA differ in this alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpt.data.batches import Feed
from gpt.model.loading.lazy import LazyWeights
from gpt.model.store import WEIGHTS_FILE
from gpt.model.transformer import GPT
from gpt.tokenizer import Tokenizer
from gpt.train.objectives import NextTokenObjective, Objective
from gpt.train.resuming.checkpoints import Progress


@dataclass(frozen=True)
class Job:
    model: GPT
    """The parameters that require gradients are the ones that train and are saved."""
    tokenizer: Tokenizer
    feed: Feed
    steps: int
    sequence_length: int
    """The longest row, and the unit of `train.micro_batch`."""
    from_scratch: bool
    packed: bool
    """Whether rows are examples of many lengths, as against windows of one."""
    identity: dict[str, Any]
    """The model and the data, as far as a resumed run must share them."""
    describe: Callable[[Path, Progress], None]
    """Writes what makes a folder of the weights a model or an adapter."""
    sample_prompts: list[list[int]]
    weights: LazyWeights = field(default_factory=dict)
    """What the model's empty parameters start from, once their dtype and device are known."""
    objective: Objective = field(default_factory=NextTokenObjective)
    run_files: dict[str, str] = field(default_factory=dict)
    """More files for the run folder, by name."""
    weights_file: str = WEIGHTS_FILE
    stored_name: Callable[[str], str] = str
    """A parameter's name in the weights file."""
