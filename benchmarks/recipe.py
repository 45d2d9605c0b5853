"""Time to a loss: the default recipe beside GPT-2 with AdamW, at one depth, width and batch.

Both run on Graft's trainer, so the ratio is the recipe's alone. The arguments are the baseline's
learning rates to try; each takes about 20 minutes on two cores.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import GRAFT, data, report, timed
from gpt.run_folder import read_metrics

CLASSIC = (
    "model.preset=gpt2-124m model.heads=4 model.tied_head=true optimizer.name=adamw "
    "optimizer.weight_decay=0.1 schedule.name=cosine schedule.final_fraction=0.1 "
    "schedule.warmup_steps=40 train.sampled_softmax=false train.max_steps=740 train.eval_every=740"
)
DEFAULT = "train.max_steps=400"


def main(rates: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        timed(GRAFT, "prepare", data("wikipedia"), "--out", f"{folder}/tokens")

        def train(name: str, keys: str) -> dict[str, Any]:
            run = Path(folder, name)
            where = [f"data.path={folder}/tokens", f"run.dir={run}"]
            seconds = timed(
                GRAFT, "pretrain", "--config", "small-cpu", *where, *keys.split()
            ).seconds
            last = read_metrics(run)[-1]
            row = {
                "recipe": name,
                "tokens": last["tokens"],
                "val loss": last["val_loss"],
                "seconds": seconds,
            }
            print(row, flush=True)
            return row

        ours = train("default", DEFAULT)
        classics = [
            train(f"classic, lr {rate}", f"{CLASSIC} optimizer.lr={rate}") for rate in rates
        ]
    best = min(classics, key=lambda row: row["val loss"])
    ours["share of the time"] = ours["seconds"] / best["seconds"]
    ours["loss reached"] = ours["val loss"] <= best["val loss"]
    report("recipe", [*classics, ours])


if __name__ == "__main__":
    main(sys.argv[1:] or ["0.00075", "0.0015", "0.003", "0.006"])
