"""What loading a random bf16 checkpoint adds to the peak of resident memory, over its size."""

import argparse
import json
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from adapters.answering.assistant import Assistant
from benchmarks.common import report
from gpt.generate import weights
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling
from gpt.model.loading.compressed import import_bitsandbytes
from gpt.model.shape import Shape
from gpt.model.store import WEIGHTS_FILE, open_model, save_model
from gpt.model.transformer import empty_model
from gpt.tokenizer import CharTokenizer


def write_checkpoint(folder: Path, layers: int, width: int) -> None:
    shape = Shape(layers=layers, width=width, vocab_size=16 * width, tied_head=False)
    model = empty_model(shape).bfloat16().to_empty(device="cpu").requires_grad_(False)
    for parameter in model.parameters():
        parameter.uniform_(-0.03, 0.03)
    save_model(model, CharTokenizer.fit([]), folder)


def answer(folder: Path, quantize: str | None) -> None:
    engine = Assistant(folder, "bfloat16", quantize=quantize).engine
    engine.complete([Request([1, 2, 3], Sampling(2, 0))])


CASES: dict[str, Callable[[Path], object]] = {
    "fingerprint": lambda folder: open_model(folder).fingerprint,
    "bfloat16": lambda folder: answer(folder, None),
    "nf4": lambda folder: answer(folder, "nf4"),
}


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def added_share(case: str, folder: Path) -> float:
    before = _peak_bytes()
    CASES[case](folder)
    return (_peak_bytes() - before) / (folder / WEIGHTS_FILE).stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--layers", type=int, default=18)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given = parser.parse_args()
    weights.LARGE_PARAMETERS = 0  # a small checkpoint stands for a large one
    import_bitsandbytes()  # libraries are not counted
    torch.set_num_threads(1)  # which forking needs
    forking = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch, forking.Pool(1, maxtasksperchild=1) as fresh:
        folder = Path(scratch, "model")
        fresh.apply(write_checkpoint, (folder, given.layers, given.width))
        shares = {case: fresh.apply(added_share, (case, folder)) for case in CASES}
        size = (folder / WEIGHTS_FILE).stat().st_size
    if given.json:
        print(json.dumps(shares))
    else:
        report("loading", [{"checkpoint GB": size / 1e9} | shares])


if __name__ == "__main__":
    main()
