"""`graft pretrain` as a script, for `python`, `torchrun` and `deepspeed`."""

import sys

from launch.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
