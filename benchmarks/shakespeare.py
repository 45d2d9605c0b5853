"""`shakespeare-cpu` beside nanoGPT's CPU recipe, each as a whole process.

The argument is a checkout of github.com/karpathy/nanoGPT.
"""

import os
import pickle
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import GRAFT, data, options, report, timed
from benchmarks.untuned import OTHER_TEXT
from gpt.data.formats.documents import read_pieces
from gpt.data.sources.parts import find_parts
from gpt.storage.run_folder import read_metrics

# The settings for a CPU in nanoGPT's README.
NANOGPT = (
    "train.py config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 "
    "--log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 "
    "--max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)


def write_for_nanogpt(source: Path, folder: Path) -> None:
    text = "".join(piece.text for part in find_parts(str(source)) for piece in read_pieces(part))
    characters, ids = np.unique(list(text), return_inverse=True)
    train, val = np.split(ids.astype(np.uint16), [len(ids) * 9 // 10])
    train.tofile(folder / "train.bin")
    val.tofile(folder / "val.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(characters)}))


def main(checkout: Path, untuned: bool) -> None:
    text = OTHER_TEXT if untuned else "tinyshakespeare.txt"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRAFT_CACHE"] = f"{folder}/cache"  # so that our time includes tokenizing
        keys = [f"data.path={data(text)}", f"run.dir={folder}/run"]
        ours = timed(GRAFT, "pretrain", "--config", "shakespeare-cpu", *keys)
        last = read_metrics(Path(folder, "run"))[-1]
        write_for_nanogpt(data(text), Path(folder))
        places = [f"--dataset={folder}", f"--out_dir={folder}/out"]
        theirs = timed(sys.executable, *NANOGPT.split(), *places, cwd=checkout)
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
        untuned,
    )


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("checkout", type=Path)
    main(**vars(parser.parse_args()))
