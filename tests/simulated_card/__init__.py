"""A CUDA card that is not there, so that Graft's and DeepSpeed's CUDA branches run on a CPU.

Tensors stay in host memory, and a tag on their storage says that they are on the card. The card
refuses mixed devices, replays CUDA graphs, and counts launches, waits, bytes moved and memory.
It has no clock, no concurrent streams and no compiler: compiled code runs operation by operation.
"""

import os
from pathlib import Path


def environment(card="3080ti"):
    """Variables that put the card into every Python process that is started with them."""
    here = Path(__file__).parent
    path = os.pathsep.join(map(str, (here / "site", here.parent.parent)))
    inherited = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    return inherited | {"PYTHONPATH": path, "SIMULATED_CARD": card}
