"""Work that would slow the answers if it ran in the server's process."""

import os
import subprocess
import sys


def start_module(name: str, *arguments: str) -> subprocess.Popen[str]:
    """It imports from where this process does, which in a Space is not an installed package."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command, pipe = [sys.executable, "-P", "-m", name, *arguments], subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True)
