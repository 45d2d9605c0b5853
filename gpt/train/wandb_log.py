"""Weights & Biases. It never prompts, and whatever goes wrong with it, training goes on."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpt.config import WandbConfig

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


class WandbLog:
    def __init__(self, config: WandbConfig, folder: Path, notify: Callable[[str], None]) -> None:
        self.config, self.folder, self.notify = config, folder, notify
        self.run: Any = None
        self.failures: set[str] = set()

    @contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # nothing that a dashboard can raise is worth a run
            if action not in self.failures:
                self.failures.add(action)
                self.notify(f"W&B could not {action} ({error!r:.200}); training goes on")

    def start(self, run_id: str, settings: dict[str, Any], *, new: bool) -> None:
        if not (self.config.project or self.config.offline):
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        if not self.config.offline and os.environ.get("WANDB_MODE", "online") == "online":
            with self._tolerating("go online, so it logs into the run folder for `wandb sync`"):
                self._open(run_id, settings, "online")
            if self.run and new:
                with self._tolerating("save the dashboard"):
                    self.notify(
                        f"dashboard: {dashboard(self.run.entity, self.run.project).save().url}"
                    )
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
            resume="allow" if mode == "online" else None,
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
        # Our own axis: W&B drops rows at an earlier step of its own, as after a resume.
        self.run.define_metric("*", step_metric="tokens")

    def log(self, row: dict[str, Any], samples: list[tuple[str, str]]) -> None:
        if self.run is None:
            return
        import wandb

        with self._tolerating("log"):
            values = {series: row[key] for key, series in SERIES.items() if key in row}
            if samples:
                rows = [[row["step"], prompt, text] for prompt, text in samples]
                values[SAMPLES] = wandb.Table(["step", "prompt", "text"], rows)
            self.run.log(values | {"step": row["step"], "tokens": row["tokens"]})

    def finish(self) -> None:
        if self.run is not None:
            with self._tolerating("finish"):
                self.run.finish()
