"""`graft sft` as a script, for `python`, `torchrun` and `deepspeed`."""

import sys

from launch.cli import main

if __name__ == "__main__":
    main(["sft", *sys.argv[1:]])
