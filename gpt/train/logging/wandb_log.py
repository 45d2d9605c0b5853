"""Weights & Biases. It never prompts, and whatever goes wrong with it, training goes on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpt.config import WandbConfig
from gpt.notes import say

SERIES = {
    "loss": "train/loss",
    "val_loss": "validation/loss",
    "val_bits_per_byte": "validation/bits_per_byte",
    "lr": "optimizer/learning_rate",
    "grad_norm": "optimizer/gradient_norm",
    "tokens_per_second": "speed/tokens_per_second",
    "mfu": "speed/mfu",
    "memory_gib": "memory/used_gib",
}
SAMPLES = "samples/table"
PATIENCE_SECONDS = 30
VIEW_NAME = "nw-graft-v"
"""In W&B's form for saved views. The library draws a new one for each, and cannot list them."""


def dashboard(entity: str, project: str) -> Any:
    """A saved view with a section for each group of series, plotted against tokens."""
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    sections: dict[str, list[Any]] = {}
    for series in SERIES.values():
        section, title = series.replace("_", " ").split("/")
        sections.setdefault(section, []).append(
            panels.LinePlot(title=title, x="tokens", y=[series])
        )
    sections["samples"] = [panels.WeavePanelSummaryTable(table_name=SAMPLES)]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Graft",
        sections=[workspaces.Section(name=n, panels=p, is_open=True) for n, p in sections.items()],
    )


def save_dashboard(entity: str, project: str) -> str:
    """The address of the project's one view. One that exists keeps the user's changes."""
    view = dashboard(entity, project)
    view._internal_name = VIEW_NAME
    try:
        view.from_url(view.url)
    except ValueError as error:
        if "not found" not in str(error):
            raise
        view.save()
    return str(view.url)


class WandbLog:
    def __init__(self, config: WandbConfig, folder: Path) -> None:
        self.config, self.folder = config, folder
        self.run: Any = None
        self.failures: set[str] = set()
        self.last_step = 0
        """W&B cannot take a row back, so steps that are done again after a crash are not sent."""

    @contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # nothing that a dashboard can raise is worth a run
            if action not in self.failures:
                self.failures.add(action)
                say(f"W&B could not {action} ({error!r:.200}); training goes on")

    def start(self, run_id: str, settings: dict[str, Any]) -> None:
        if not (self.config.project or self.config.offline):
            return
        self.last_step_file = self.folder / f".graft-wandb-{run_id}"
        with suppress(OSError, ValueError):
            self.last_step = int(self.last_step_file.read_text())
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        if not self.config.offline and os.environ.get("WANDB_MODE", "online") == "online":
            with self._tolerating("go online, so it logs into the run folder for `wandb sync`"):
                self._open(run_id, settings, "online")
            if self.run:
                with self._tolerating("save the dashboard"):
                    say(f"dashboard: {save_dashboard(self.run.entity, self.run.project)}")
        if self.run is None and os.environ.get("WANDB_MODE") != "disabled":
            with self._tolerating("start"):
                self._open(run_id, settings, "offline")

    def _open(self, run_id: str, settings: dict[str, Any], mode: Any) -> None:
        import wandb

        if mode == "online" and not wandb.login(prompt=False, verify=False):
            raise PermissionError("not logged in: run `wandb login`")
        self.run = wandb.init(
            project=self.config.project,
            entity=self.config.entity,
            id=run_id,
            name=self.folder.resolve().name,
            dir=self.folder,
            config=settings,
            allow_val_change=True,
            mode=mode,
            resume="allow",  # offline too, or `wandb sync` puts each start in place of the last
            settings=wandb.Settings(
                init_timeout=PATIENCE_SECONDS,
                finish_timeout=PATIENCE_SECONDS,
                console="off",
                quiet=True,
                disable_git=True,
                save_code=False,
                x_disable_meta=True,  # the command line may hold a signed link
            ),
        )
        self.run.define_metric("*", step_metric="tokens")

    def log(self, row: dict[str, Any], samples: list[tuple[str, str]]) -> None:
        if self.run is None or row["step"] <= self.last_step:
            return
        import wandb

        with self._tolerating("log"):
            values = {series: row[key] for key, series in SERIES.items() if key in row}
            if samples:
                rows = [[row["step"], prompt, text] for prompt, text in samples]
                values[SAMPLES] = wandb.Table(["step", "prompt", "text"], rows)
            self.run.log(values | {"step": row["step"], "tokens": row["tokens"]})
            self.last_step_file.write_text(str(row["step"]))

    def finish(self) -> None:
        if self.run is not None:
            with self._tolerating("finish"):
                self.run.finish()
