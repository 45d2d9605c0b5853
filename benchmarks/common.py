"""What the benchmarks share: finding data, timing commands and reporting."""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib.metadata import distributions
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

GRAFT = str(Path(sys.executable).with_name("graft"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
PACKAGES = ("torch", "deepspeed", "tiktoken", "transformers", "peft", "trl", "lm_eval")
RESULTS = Path(__file__).parent / "results"


class Finished(NamedTuple):
    seconds: float
    peak_mib: float
    output: str

    @property
    def cost(self) -> dict[str, float]:
        return {"seconds": self.seconds, "peak_mib": self.peak_mib}


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--untuned", action="store_true", help="use other models and data")
    return parser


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


def native_dtype() -> str:
    """The number format that Graft picks here, for a peer to use too."""
    from gpt.device.hardware import default_device, pick_dtype

    return str(pick_dtype("auto", default_device())).removeprefix("torch.")


def random_adapters(base: str | Path, folder: Path, count: int) -> list[str]:
    """Of rank 16 on every linear layer of the blocks, and large enough to change the answers."""
    import torch
    from safetensors.torch import save_file

    from adapters.config import LoraConfig
    from adapters.lora import layers as lora
    from gpt.model.store import open_model
    from gpt.model.transformer import empty_model

    model, names = empty_model(open_model(base).shape), [f"a{n:02}" for n in range(count)]
    config = lora.add_lora(model, LoraConfig(), str(base))
    shapes = {lora.stored_name(k): p.shape for k, p in model.named_parameters() if "lora_" in k}
    torch.manual_seed(0)
    for name in names:
        config.save_pretrained(folder / name)
        weights = {key: 0.02 * torch.randn(shape) for key, shape in shapes.items()}
        save_file(weights, folder / name / lora.WEIGHTS_FILE)
    return names


def step_seconds(rows: Sequence[dict[str, Any]]) -> list[float]:
    """The training time before each row of metrics, since the one before it."""
    pairs = pairwise([{"tokens": 0}, *rows])
    return [(row["tokens"] - before["tokens"]) / row["tokens_per_second"] for before, row in pairs]


def remembered(path: Path, measure: Callable[..., Any], *arguments: object) -> Any:
    """The result of a long measurement, kept in `path` so that a rerun goes on after it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(*arguments)))
        print(f"{path.parent.name} {path.stem}: {path.read_text():.300}", flush=True)
    return json.loads(path.read_text())


def report(name: str, rows: list[dict[str, Any]], untuned: bool = False) -> None:
    import cpuinfo
    import torch

    name += "_untuned" * untuned
    machine = {
        "cpu": f"{cpuinfo.get_cpu_info()['brand_raw']}, {os.cpu_count()} cores",
        "python": platform.python_version(),
        **{d.name: d.version for name in PACKAGES for d in distributions(name=name)},
    }
    if torch.cuda.is_available():
        machine["gpu"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = Table(*columns, title=name, caption=", ".join(f"{k} {v}" for k, v in machine.items()))
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        table.add_row(*(f"{cell:,.3f}" if isinstance(cell, float) else str(cell) for cell in cells))
    Console(width=220).print(table)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps({"machine": machine, "rows": rows}, indent=2))
