"""Test and measure Graft on this machine's GPUs, and print each result as it comes.

Each part has a process of its own, so one failure costs no other. What the deadline cuts off is
named at the end, to be run by name. Random data stands in for any that is not given.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARTS = {
    "checks": ("training", "packing", "adapters", "decoding", "several_cards"),
    "figures": ("speed", "capped", "serving", "fine_tuning", "characters", "time_to_loss"),
}
NAMES = [name for names in PARTS.values() for name in names]


def run_part(name: str, given: argparse.Namespace) -> bool:
    from benchmarks.gpu import checks, figures
    from benchmarks.gpu.bench import Bench

    bench, passed, out = (
        Bench(given.inside, given.small, given.wikipedia, given.shakespeare),
        True,
        sys.stdout,
    )
    with contextlib.redirect_stdout(sys.stderr):
        for row in getattr(checks if name in PARTS["checks"] else figures, name)(bench):
            cells = (
                f"{k}: {v:,.3f}" if isinstance(v, float) else f"{k}: {v}" for k, v in row.items()
            )
            print("  " + ", ".join(cells), file=out, flush=True)
            passed &= row.get("passed", True)
    return passed


def run_all(given: argparse.Namespace, folder: str) -> dict[str, list[str]]:
    deadline, unfinished = time.monotonic() + 60 * given.minutes, {"failed": [], "out of time": []}
    options = ["--inside", folder, *["--small"] * given.small]
    options += [
        f"--{o}={getattr(given, o)}" for o in ("wikipedia", "shakespeare") if getattr(given, o)
    ]
    environment = os.environ | {"GRAFT_CACHE": f"{folder}/cache", "HF_HUB_OFFLINE": "1"}
    for name in given.parts:
        if (left := deadline - time.monotonic()) < 5:
            unfinished["out of time"].append(name)
            continue
        print(f"{name} ({left:.0f} s left)", flush=True)
        command, log = (
            [sys.executable, "-m", __package__, name, *options],
            Path(folder, f"{name}.log"),
        )
        with log.open("w") as errors:
            part = subprocess.Popen(command, stderr=errors, env=environment, start_new_session=True)
        try:
            if part.wait(left):
                unfinished["failed"].append(name)
                print(log.read_text()[-3000:], flush=True)
            elif fell_back := re.findall(".*; running without it.*", log.read_text()):
                unfinished["failed"].append(name)
                print(*fell_back, sep="\n", flush=True)
        except subprocess.TimeoutExpired:
            unfinished["out of time"].append(name)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(part.pid, signal.SIGKILL)
    return unfinished


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--small", action="store_true", help="a rehearsal, which a CPU can run")
    parser.add_argument("--wikipedia", type=Path, help="a folder from graft prepare")
    parser.add_argument("--shakespeare", type=Path, help="tinyshakespeare.txt")
    parser.add_argument("--minutes", type=float, default=8.75)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.parts) - set(NAMES):
        parser.error(f"{min(unknown)} is not one of {', '.join(NAMES)}")
    if given.inside:
        sys.exit(not run_part(given.parts[0], given))
    import torch

    if not (given.small or torch.cuda.is_available()):
        sys.exit("there is no CUDA GPU here; --small rehearses on the CPU")
    cards = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    print(f"{', '.join(cards) or 'CPU'}; torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        unfinished = run_all(given, folder)
    problems = [f"{why}: {' '.join(names)}" for why, names in unfinished.items() if names]
    sys.exit("; ".join(problems) or 0)


main()
