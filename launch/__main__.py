"""`python -m launch`, which is `graft` in a form that `torchrun -m` can start."""

from launch.cli import main

main()
