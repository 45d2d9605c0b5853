"""A recipe at full size on the simulated card, beside transformers: counts, never speeds.

Nothing is computed, so this takes seconds. The data are random tokens that make the fullest step
possible. Compiled code is counted operation by operation, which a compiler would only lower.
"""

import argparse
import contextlib
import gc
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.common import report
from benchmarks.peers.stock_trainer import StockTrainer
from gpt.data.batches import Row, most_uneven_rows, split_evenly
from gpt.device import fast_paths
from gpt.device.hardware import GIB, choose_card, find_card
from gpt.model.loading.compressed import weight_shapes
from gpt.storage.tensors import LazyTensor
from gpt.tokenizer import CharTokenizer
from gpt.train.job import Job
from gpt.train.resuming.checkpoints import Checkpoints
from gpt.train.run import train
from gpt.train.sizing.plan import Hardware, Plan, make_plan
from gpt.train.sizing.workload import Workload
from gpt.train.trainer import Trainer
from launch.exits import exiting_cleanly
from launch.planning import size_recipe
from tests.simulated_card.card import card
from tests.simulated_card.install import install

TOKENIZER = CharTokenizer.fit([])
RECIPE_CARDS = {"qlora-7b": "3080ti"}
"""For recipes that are not named after theirs."""


@dataclass
class RandomFeed:
    validation: list[Row]

    last: list[Row]
    steps: int

    def rows(self, step: int) -> list[Row]:
        return self.last if step == self.steps - 1 else self.validation


def random_rows(workload: Workload, plan: Plan) -> list[Row]:
    count, length = plan.batch_tokens // workload.sequence_length, workload.sequence_length
    if workload.packed:
        count, length = most_uneven_rows(plan.batch_tokens, plan.accumulation * plan.ranks, length)
    ids = np.random.default_rng(0).integers(TOKENIZER.end_id, size=(count, length + 1), dtype="u4")
    return [Row(row, np.ones(length + 1, bool) if workload.packed else None) for row in ids]


def run_graft(workload: Workload, rows: list[Row], folder: str) -> Counter[str]:
    model, length, config = workload.model, workload.sequence_length, workload.config
    weights = {
        name: LazyTensor(s, partial(torch.empty, s)) for name, s in weight_shapes(model).items()
    }
    prompt = rows[0].tokens[: max(1, length - config.train.sample_tokens)].tolist()
    # A pass of another shape is checked and captured while the first graph holds its memory.
    cuts = [np.array_split(row.tokens, 17) for row in rows] if length > 40 else []
    short = [Row(part, np.ones(len(part), bool)) for parts in cuts for part in parts] or rows
    # The step before the last is counted: the last is evaluated, and the first ones start up.
    count = 4 if config.zero.stage == 3 else 3
    job = Job(
        model=model,
        weights=weights,
        tokenizer=TOKENIZER,
        feed=RandomFeed(rows, short if workload.packed else rows, count),
        steps=count,
        sequence_length=length,
        from_scratch=workload.from_scratch,
        packed=workload.packed,
        identity={},
        describe=lambda *_: None,
        sample_prompts=[prompt] * 2
        if workload.packed
        else [[0]] * len(config.train.sample_prompts),
    )
    sparse = {f"train.{name}_every": 1000 for name in ("log", "eval", "checkpoint")}
    quiet = {"run.dir": Path(folder), "wandb.project": None, "wandb.offline": False}
    few = {"train.sample_tokens": min(2, config.train.sample_tokens)}
    config, take, steps = workload.with_keys(sparse | quiet | few).config, Trainer._take, []

    def counted(*arguments: Any) -> None:
        before = card.counts.copy()
        take(*arguments)
        steps.append(card.counts - before)

    # The tensors are still gathered, but no file is written.
    unsaved = patch.multiple(Checkpoints, save=lambda *_: None, publish=lambda *_: count)
    valueless = patch.object(fast_paths, "_largest_error", lambda *_: 0.0)
    with unsaved, valueless, patch.object(Trainer, "_take", counted):
        train(lambda: job, config)
    return steps[-2]


def run_peer(workload: Workload, rows: list[Row], plan: Plan) -> Counter[str]:
    """With all the memory that it wants, for one rank's share in as many passes as ours."""
    parts = split_evenly(rows, plan.accumulation * plan.ranks)[:: plan.ranks]
    capacity, card.capacity = card.capacity, 2**50
    peer = StockTrainer(workload, plan.precision)
    peer.step(parts[:1])
    before = card.counts.copy()
    peer.step(parts)
    card.capacity = capacity
    return card.counts - before


def simulate(
    recipe: str, overrides: Sequence[str], card_name: str, ranks: int, with_peer: bool = True
) -> dict[str, Any]:
    """For a process in which the simulated card of that name is installed."""
    workload, steps = size_recipe(recipe, overrides)
    plan = make_plan(workload, steps, Hardware.named(card_name, ranks))
    rows = random_rows(workload, plan)
    if workload.config.train.compile == "auto" and choose_card(card_name).has_bfloat16:
        workload = workload.with_keys({"train.compile": True})  # as a long run is
    result: dict[str, Any] = {"card": card_name, "ranks": ranks, "passes": plan.accumulation}
    result["plan_gib"] = plan.peak_bytes / GIB

    def measure(prefix: str, run: Any, *arguments: Any) -> None:
        gc.collect()
        card.computes, card.peak, held = False, card.used, card.used
        with contextlib.redirect_stdout(sys.stderr):
            counts = run(workload, rows, *arguments)
        sizes = {"moved_gib": counts["bytes"] / GIB, "peak_gib": (card.peak - held) / GIB}
        figures = {"launches": counts["launches"], "waits": counts["waits"], **sizes}
        result.update({prefix + name: value for name, value in figures.items()})

    with tempfile.TemporaryDirectory() as folder:
        measure("", run_graft, folder)
    if with_peer and StockTrainer.can_build(workload.model.shape):
        measure("peer_", run_peer, plan)
    return result


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.simulate", description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--card", help="as for graft plan; by default the recipe's, or an H100")
    parser.add_argument("--gpus", type=int, help="by default the recipe's, or one")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given = parser.parse_intermixed_args()
    name = Path(given.recipe).stem
    own_card = name.partition("-")[0] if find_card(name) else RECIPE_CARDS.get(name, "h100")
    card_name = given.card or own_card
    ranks = given.gpus or int(found[1] if (found := re.match(r"(\d+)gpu", name)) else 1)
    with exiting_cleanly():
        install(card_name, absent_ranks=ranks * (ranks > 1))
        result = simulate(given.recipe, given.overrides, card_name, ranks)
    if given.json:
        print(json.dumps(result))
        return
    columns = ("launches", "waits", "moved_gib", "peak_gib", "plan_gib")
    sides = {"Graft": "", "transformers": "peer_"}
    table = [
        {f"a step of {result['passes']} passes on {ranks} x {card_name}": side}
        | {column: result.get(prefix + column, "") for column in columns}
        for side, prefix in sides.items()
        if f"{prefix}launches" in result
    ]
    report("simulated_counts", table)


if __name__ == "__main__":
    main()
