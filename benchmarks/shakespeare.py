"""`shakespeare-cpu` beside nanoGPT's CPU recipe, each as a whole process.

The argument is a checkout of github.com/karpathy/nanoGPT whose character data is prepared.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.common import GRAFT, data, report, timed
from gpt.run_folder import read_metrics

# The settings for a CPU in nanoGPT's README.
NANOGPT = (
    "train.py config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 "
    "--log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 "
    "--max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)


def main(checkout: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRAFT_CACHE"] = f"{folder}/cache"  # so that our time includes tokenizing
        keys = [f"data.path={data('tinyshakespeare.txt')}", f"run.dir={folder}/run"]
        ours = timed(GRAFT, "pretrain", "--config", "shakespeare-cpu", *keys)
        last = read_metrics(Path(folder, "run"))[-1]
        theirs = timed(sys.executable, *NANOGPT.split(), f"--out_dir={folder}/out", cwd=checkout)
    their_loss = float(re.findall(r"val loss ([\d.]+)", theirs.output)[-1])
    runs = [
        ("nanoGPT", 2000 * 12 * 64, their_loss, theirs),
        ("Graft", last["tokens"], last["val_loss"], ours),
    ]
    report(
        "shakespeare",
        [
            {
                "trainer": name,
                "tokens": tokens,
                "val loss": loss,
                "seconds": run.seconds,
                "speed-up": theirs.seconds / run.seconds,
            }
            for name, tokens, loss, run in runs
        ],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
