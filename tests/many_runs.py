"""Run several `graft` commands in one process, to pay for starting the ranks only once."""

import json
import sys

from launch.cli import app

for arguments in json.loads(sys.argv[-1]):
    app(arguments, standalone_mode=False)
