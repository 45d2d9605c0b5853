"""Graft from Python. Each function imports what it needs, so `import graft` loads no torch."""

from gpt.errors import GraftError
from graft.inference import Model, load
from graft.training import evaluate, pretrain, sft

__all__ = ["GraftError", "Model", "evaluate", "load", "pretrain", "sft"]
