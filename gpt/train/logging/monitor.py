"""Watching a run: the progress line, `metrics.jsonl`, the loss plot and W&B."""

import json
import math
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch

from gpt.config import RunConfig
from gpt.device.hardware import GIB, find_card
from gpt.errors import GraftError
from gpt.notes import say
from gpt.storage.files import atomic, write_text
from gpt.storage.run_folder import METRICS_FILE, PLOT_FILE, read_metrics
from gpt.train.job import Job
from gpt.train.logging.saved_config import save_config
from gpt.train.logging.wandb_log import WandbLog
from gpt.train.optim.groups import peak_rates
from gpt.train.ranks.world import World
from gpt.train.resuming.checkpoints import Progress
from gpt.train.sizing.execution import Execution
from gpt.train.sizing.workload import Workload

Metrics = dict[str, Any]


class Monitor:
    """Every rank may `measure`; only the leader starts and records."""

    def __init__(
        self, config: RunConfig, job: Job, workload: Workload, execution: Execution, world: World
    ) -> None:
        self.config, self.job, self.execution, self.world = config, job, execution, world
        self.folder = config.run.dir
        self.wandb = WandbLog(config.wandb, self.folder)
        self.peak_rate = peak_rates(config.optimizer, job.model.shape, job.from_scratch)["matrix"]
        self.summary = workload.summary
        self.on_gpu = world.device.type == "cuda"
        card = find_card(torch.cuda.get_device_name()) if self.on_gpu else None
        self.peak_tokens_per_second = None
        if card and execution.dtype != torch.float32:
            peak_flops = card.peak_tflops * 1e12 * world.size
            self.peak_tokens_per_second = peak_flops / workload.flops_per_token
        self.val_tokens_per_byte = 0.0
        self.restart_clock(Progress())

    def start(self, run_id: str, progress: Progress) -> None:
        resolved = save_config(self.config, self.job)
        # Steps after the checkpoint are about to be done, and logged, again.
        logged = progress.step - bool(progress.awaiting_evaluation)
        kept = (row for row in read_metrics(self.folder) if row["step"] <= logged)
        write_text(self.folder / METRICS_FILE, "".join(json.dumps(row) + "\n" for row in kept))
        self.wandb.start(run_id, resolved)

        rows, decode = self.job.feed.validation, self.job.tokenizer.decode
        end_id = self.job.tokenizer.end_id
        targets = (row.tokens[1:][row.scored] for row in rows)
        text_bytes = sum(len(decode(ids[ids != end_id].tolist()).encode()) for ids in targets)
        self.val_tokens_per_byte = sum(row.target_count for row in rows) / max(1, text_bytes)

        execution = self.execution
        say(
            f"{self.summary}; {self.job.steps:,} steps of {self.config.train.batch_tokens:,} "
            f"tokens (accumulation {execution.passes}) on {self.world.size} x "
            f"{self.world.device.type}, ZeRO-{execution.stage}, "
            f"{str(execution.dtype).removeprefix('torch.')}"
        )
        if progress.step:
            say(f"resuming from step {progress.step}")
        self.restart_clock(progress)

    def restart_clock(self, progress: Progress) -> None:
        """Speed is taken between two readings of the loss, leaving out evaluation and saving."""
        self.mark = time.perf_counter(), progress.step, progress.tokens

    def measure(
        self, progress: Progress, loss: float, rate_factor: float, grad_norm: float | None
    ) -> Metrics:
        then, step, tokens = self.mark
        seconds = time.perf_counter() - then
        speed = (progress.tokens - tokens) / seconds
        row = {
            "step": progress.step,
            "tokens": progress.tokens,
            "loss": loss,
            "lr": self.peak_rate * rate_factor,
            "grad_norm": grad_norm,
            "tokens_per_second": speed,
            "mfu": self.peak_tokens_per_second and speed / self.peak_tokens_per_second,
            "memory_gib": self._peak_memory() / GIB,
            "seconds_left": seconds / (progress.step - step) * (self.job.steps - progress.step),
        }
        # A step that fp16 skipped has an infinite norm, which JSON cannot hold.
        return {k: value for k, value in row.items() if value is not None and math.isfinite(value)}

    def _peak_memory(self) -> int:
        if self.on_gpu:
            return torch.cuda.max_memory_allocated()
        return int(psutil.Process().memory_info().rss)

    def record(self, row: Metrics, samples: list[tuple[str, str]]) -> None:
        if "val_loss" in row:
            row["val_bits_per_byte"] = row["val_loss"] * self.val_tokens_per_byte / math.log(2)
        try:
            with (self.folder / METRICS_FILE).open("a") as metrics:
                metrics.write(json.dumps(row) + "\n")
            if "val_loss" in row:
                plot_losses(self.folder)
        except OSError as error:
            raise GraftError(
                f"could not log step {row['step']} in {self.folder}: {error.strerror}. "
                "What was saved before is intact"
            ) from None
        say(progress_line(row, self.job.steps))
        for prompt, text in samples:
            say(f"  {prompt[-60:]!r} -> {text!r}")
        self.wandb.log(row, samples)


def progress_line(row: Metrics, steps: int) -> str:
    parts = [f"step {row['step']:>{len(str(steps))}}/{steps}", f"loss {row['loss']:.4f}"]
    if "val_loss" in row:
        parts.append(f"val {row['val_loss']:.4f}")
    parts.append(f"{row['tokens_per_second']:,.0f} tokens/s")
    if "mfu" in row:
        parts.append(f"MFU {row['mfu']:.0%}")
    return "  ".join([*parts, f"{timedelta(seconds=round(row['seconds_left']))} left"])


def plot_losses(run: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    rows = read_metrics(run)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        points = [(row["tokens"], row[key]) for row in rows if key in row]
        axes.plot(*zip(*points, strict=True), style, label=label, markersize=4)
    axes.set(xlabel="tokens", ylabel="loss (nats a token)")
    axes.set_title(run.resolve().name, parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    with atomic(run / PLOT_FILE) as scratch:
        figure.savefig(scratch, format="png", dpi=120)
