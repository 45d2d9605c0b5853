"""What the benchmarks share: finding data, timing commands and reporting."""

import json
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

GRAFT = str(Path(sys.executable).with_name("graft"))
RESULTS = Path(__file__).parent / "results"


class Finished(NamedTuple):
    seconds: float
    peak_mib: float
    output: str


def data(name: str) -> Path:
    path = Path(os.environ.get("GRAFT_DATA", "."), name).resolve()
    if not path.exists():
        sys.exit(f"set GRAFT_DATA to a folder that holds {name}")
    return path


def timed(*command: object, cwd: Path | None = None) -> Finished:
    """A whole process, from its start to its exit."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=subprocess.PIPE, text=True)
    output = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} failed:\n{output}")
    return Finished(time.perf_counter() - started, usage.ru_maxrss / 1024, output)


def report(name: str, rows: list[dict[str, Any]]) -> None:
    import cpuinfo

    machine = {
        "cpu": f"{cpuinfo.get_cpu_info()['brand_raw']}, {os.cpu_count()} cores",
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "deepspeed", "tiktoken")},
    }
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = Table(*columns, title=name, caption=", ".join(f"{k} {v}" for k, v in machine.items()))
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        table.add_row(*(f"{cell:,.3f}" if isinstance(cell, float) else str(cell) for cell in cells))
    Console(width=140).print(table)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps({"machine": machine, "rows": rows}, indent=2))
