"""What the tests call in the process that has the simulated card."""

import io
from collections import Counter
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from gpt.train.trainer import Trainer
from launch.cli import app
from tests.simulated_card.card import card


class Outcome(NamedTuple):
    output: str
    errors: str
    steps: list[Counter]
    """The counts of each training step."""
    total: Counter


def graft(arguments, fault=nullcontext):
    take, steps, start = Trainer._take, [], card.counts.copy()

    def counted(*given):
        before = card.counts.copy()
        take(*given)
        steps.append(card.counts - before)

    with (
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
        patch.object(Trainer, "_take", counted),
        fault(),
    ):
        app(list(map(str, arguments)), standalone_mode=False)
    return Outcome(output.getvalue(), errors.getvalue(), steps, card.counts - start)
