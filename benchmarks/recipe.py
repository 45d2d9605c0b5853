"""Time to a loss: the default recipe beside GPT-2 with AdamW, at one depth, width and batch.

Both run on Graft's trainer, so the ratio is the recipe's alone. The arguments are the baseline's
learning rates to try; each takes about 20 minutes on two cores. The untuned corpus has
tokens for a quarter of the steps.
"""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import GRAFT, data, options, report, timed
from benchmarks.untuned import SHORT_DOCUMENTS
from gpt.storage.run_folder import read_metrics

CLASSIC = (
    "model.preset=gpt2-124m model.heads=4 model.tied_head=true optimizer.name=adamw "
    "optimizer.weight_decay=0.1 schedule.name=cosine schedule.final_fraction=0.1 "
    "train.sampled_softmax=false train.eval_every=1000"
)
DEFAULT_STEPS, CLASSIC_STEPS, CLASSIC_WARMUP = 400, 740, 40


def main(rates: list[str], untuned: bool) -> None:
    corpus, shorter = (SHORT_DOCUMENTS, 4) if untuned else ("wikipedia", 1)
    with tempfile.TemporaryDirectory() as folder:
        timed(GRAFT, "prepare", data(corpus), "--out", f"{folder}/tokens")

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

        ours = train("default", f"train.max_steps={DEFAULT_STEPS // shorter}")
        steps = f"train.max_steps={CLASSIC_STEPS // shorter}"
        steps += f" schedule.warmup_steps={CLASSIC_WARMUP // shorter}"
        classics = [
            train(f"classic, lr {rate}", f"{CLASSIC} {steps} optimizer.lr={rate}") for rate in rates
        ]
    best = min(classics, key=lambda row: row["val loss"])
    ours["share of the time"] = ours["seconds"] / best["seconds"]
    ours["loss reached"] = ours["val loss"] <= best["val loss"]
    report("recipe", [*classics, ours], untuned)


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("rates", nargs="*", default=["0.00075", "0.0015", "0.003", "0.006"])
    main(**vars(parser.parse_args()))
