"""The benchmarks in turn, ours beside the peers. With no NAME, all of them."""

import shutil
import subprocess
import sys

from benchmarks.common import options

# The arguments for a GPU or a long wait, and then with --small.
BENCHMARKS = {
    "start_up": ("", ""),
    "prepare": ("", ""),
    "pretraining": ("", "--small"),
    "fine_tuning": ("", "--no-scores qa:16000 summarization:8000 instruction:8000"),
    "evaluation": ("", "100 60 3"),
    "serving": ("", ""),
    "routing": ("", ""),
    "retrieval": ("", ""),
}
WITH_OTHER_INPUTS = BENCHMARKS.keys() - {"routing", "retrieval"}


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS), metavar="NAME")
    parser.add_argument("--small", action="store_true", help="sizes for a CPU")
    given = parser.parse_args()
    if unknown := set(given.names) - BENCHMARKS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(BENCHMARKS)}")
    if "pretraining" in given.names and not (given.small or shutil.which("nvidia-smi")):
        parser.error("pretraining at full size would take a CPU weeks: add --small")
    failed = []
    for name in given.names:
        arguments = BENCHMARKS[name][given.small].split()
        arguments += ["--untuned"] * (given.untuned and name in WITH_OTHER_INPUTS)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode:
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
