"""Pretraining beside the plain-PyTorch baseline: tokens a second, and time to a loss.

Without --small this is for a GPU. The seconds leave out the first step, which compiles and is
given beside them, and evaluations.
"""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import data, options, report, step_seconds
from benchmarks.peers import plain_gpt
from benchmarks.peers.attention import fastest_attention
from benchmarks.untuned import OTHER_TEXT, SHORT_DOCUMENTS
from gpt.config import PretrainConfig
from gpt.data.corpus import open_corpus
from gpt.data.windows import WindowFeed
from gpt.recipes import load_config
from gpt.storage.run_folder import read_metrics
from gpt.train.pretrain import pretrain

Rows = Sequence[dict[str, Any]]
SMALL = {"layers": 2, "width": 128, "context": 64}
NANOGPT_BEST = 1.4697


def sizes(shape: dict[str, int]) -> list[str]:
    return [f"model.{name}={value}" for name, value in shape.items()]


def start_afresh() -> None:
    """An earlier run's memory would shrink the micro-batch, and its shapes the compiled speed."""
    gc.collect()
    torch.compiler.reset()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def compared(row: dict[str, Any], theirs: dict[str, Any], target: float) -> dict[str, Any]:
    share = {"share of the time": row["seconds"] / theirs["seconds"]}
    return row | (share if row["val loss"] <= target else {"reached the loss": False})


def ours(recipe: str, run: Path, *keys: str) -> Rows:
    start_afresh()
    pretrain(
        load_config(PretrainConfig, recipe, [f"run.dir={run}", "train.sample_tokens=0", *keys])
    )
    return read_metrics(run)


def baseline(keys: Sequence[str], batch: int, steps: int | None, **recipe: Any) -> Rows:
    """Without `steps`, for one pass over the data."""
    start_afresh()
    config = load_config(PretrainConfig, "h100-124m", ["data.max_tokens=null", *keys])
    corpus, context = open_corpus(config.data), recipe.get("context", 1024)
    feed = WindowFeed(corpus, context, batch, config.train.eval_tokens, seed=0)
    steps, micro_batch = steps or corpus.train_tokens // batch, min(64, batch // context)
    while True:  # the largest micro-batch that this card holds
        plan = plain_gpt.Recipe(corpus.tokenizer.vocab_size, steps, micro_batch, **recipe)
        try:
            with fastest_attention(plan.width // 64, 64, context):
                return list(plain_gpt.train(plan, feed))
        except torch.OutOfMemoryError:
            if not (micro_batch := micro_batch // 2):
                raise
        start_afresh()


def summary(name: str, rows: Rows, target: float | None = None) -> dict[str, Any]:
    """Up to the first evaluation at or below `target`, or else to the end."""
    ends = [i for i, row in enumerate(rows) if target and row.get("val_loss", np.inf) <= target]
    rows = rows[: ends[0] + 1] if ends else rows
    first, *later = step_seconds(rows)
    return {
        "run": name,
        "tokens": rows[-1]["tokens"],
        "tokens/s": (rows[-1]["tokens"] - rows[0]["tokens"]) / sum(later),
        "seconds": sum(later),
        "first step, s": first,
        "val loss": min(row["val_loss"] for row in rows if "val_loss" in row),
    } | ({"MFU": rows[-1]["mfu"]} if "mfu" in rows[-1] else {})


def speed(folder: Path, tokens: Sequence[str], small: bool) -> Iterator[dict[str, Any]]:
    shape, batch, steps = (SMALL, 512, 6) if small else ({}, 524_288, 8)
    keys = [
        *tokens,
        "data.max_tokens=null",
        f"train.batch_tokens={batch}",
        f"train.eval_tokens={batch // 8}",
    ]
    theirs = summary("baseline, GPT-2", baseline(keys, batch, steps, compile=not small, **shape))
    yield theirs
    keys += [
        *sizes(shape),
        f"train.max_steps={steps}",
        "train.log_every=2",
        "train.sampled_softmax=false",
    ]
    keys.append(f"train.compile={not small}")
    row = summary("124m", ours("h100-124m", folder / "124m", *keys))
    yield row | {"speed-up": row["tokens/s"] / theirs["tokens/s"]}
    yield summary(
        "500m", ours("h100-124m", folder / "500m", *keys, "model.preset=500m", "train.max_steps=4")
    )


def time_to_loss(folder: Path, tokens: Sequence[str], small: bool) -> Iterator[dict[str, Any]]:
    """The baseline makes one pass at each setting. Ours runs ever longer until it is as good."""
    shape, batches = (SMALL, (512,)) if small else ({}, (16_384, 65_536))
    keys = [*tokens, f"data.max_tokens={20_000 * small or 'null'}", "data.val_fraction=0.01"]
    keys += ["train.eval_tokens=1024"] * small
    swept = []
    for batch in batches:
        for rate in (6e-4, 1.5e-3, 3e-3)[small:]:
            rows = baseline(keys, batch, None, rate=rate, compile=not small, **shape)
            swept.append(summary(f"baseline, batch {batch:,}, rate {rate}", rows))
            yield swept[-1]
    best = min(swept, key=lambda row: row["val loss"])
    keys += [
        *sizes(shape),
        f"train.batch_tokens={batches[0] * (2 - small)}",
        "train.max_steps=null",
    ]
    keys += [
        "train.eval_every=1000000",
        "train.checkpoint_every=1000000",
        f"train.compile={not small}",
    ]
    for share in (0.25, 0.35, 0.5, 1):
        rows = ours("h100-124m", folder / f"share-{share}", *keys, f"train.epochs={share}")
        row = summary(f"Graft, {share:.0%} of a pass", rows)
        yield compared(row, best, best["val loss"])
        if row["val loss"] <= best["val loss"]:
            return


def characters(folder: Path, text: Path, small: bool) -> Iterator[dict[str, Any]]:
    """The baseline has the size and settings of nanoGPT's recipe for this text."""
    shape = SMALL if small else {"layers": 6, "width": 384, "context": 256}
    keys = [f"data.path={text}", "data.tokenizer=char", "data.val_fraction=0.1"]
    keys += [
        "train.eval_tokens=1024",
        "train.max_steps=8",
        "train.batch_tokens=512",
        "model.heads=2",
    ] * small
    classic = {
        "dropout": 0.2,
        "rate": 1e-3,
        "second_beta": 0.99,
        "eval_every": 250,
        "compile": not small,
    }
    rows = baseline(keys, *(512, 8) if small else (16_384, 5000), **classic, **shape)
    theirs = summary("baseline, characters", rows, NANOGPT_BEST)
    yield theirs
    rows = ours(
        "shakespeare-gpu", folder / "characters", *keys, *sizes(shape), f"train.compile={not small}"
    )
    row = summary("Graft, characters", rows, NANOGPT_BEST)
    yield compared(row, theirs, NANOGPT_BEST)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()
    corpus, text = (
        (SHORT_DOCUMENTS, OTHER_TEXT) if given.untuned else ("wikipedia", "tinyshakespeare.txt")
    )
    small, tokens = given.small, [f"data.path={data(corpus)}"]
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            *speed(Path(scratch), tokens, small),
            *time_to_loss(Path(scratch), tokens, small),
            *characters(Path(scratch), data(text), small),
        ]
    report("pretraining", rows, given.untuned)


if __name__ == "__main__":
    main()
