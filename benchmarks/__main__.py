"""Every benchmark in turn, ours beside the peers: `python -m benchmarks [--small] [NAME...]`."""

import argparse
import subprocess
import sys

# The arguments at full size, and then with --small.
BENCHMARKS = {
    "start_up": ("", ""),
    "prepare": ("", ""),
    "pretraining": ("", "--small"),
    "fine_tuning": ("", "qa:8000:20 summarization:4000:8 instruction:4000:8 qa-full:4000:20"),
    "evaluation": ("", "50 20 2"),
    "serving": ("", ""),
    "routing": ("", ""),
    "retrieval": ("", ""),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS))
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.names) - BENCHMARKS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(BENCHMARKS)}")
    failed = []
    for name in given.names:
        arguments = BENCHMARKS[name][given.small].split()
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode:
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
