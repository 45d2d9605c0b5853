"""Checkpoints: a model or adapter folder, plus optimizer state and the run's progress."""

import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from gpt.errors import GraftError
from gpt.notes import say
from gpt.storage.files import (
    DamagedFileError,
    atomic,
    read_versioned,
    scratch_path,
    write_versioned,
)
from gpt.storage.outputs import unused_path
from gpt.storage.run_folder import CHECKPOINTS, RESULT, checkpoint_folder, checkpoint_steps
from gpt.storage.tensors import TensorStream, write_stream

FORMAT_VERSION = 1
PROGRESS_FILE = "progress.json"
OPTIMIZER_FILE = "optimizer.safetensors"
STEP_FILE = "graft-step.json"
LEFTOVER = re.compile(r"\.(graft-)?step-\d{8,}\.(partial|replaced|old)")


@dataclass
class Progress:
    """All of a run's state besides tensors. Data order, rate and dropout follow from the step."""

    step: int = 0
    tokens: int = 0
    best_step: int | None = None
    best_val_loss: float | None = None
    evaluations_since_best: int = 0
    evaluated_tokens: int = 0
    awaiting_evaluation: dict[str, Any] | None = None
    """The step's metrics so far, if a signal came before its evaluation was done."""
    counters: dict[str, Any] = field(default_factory=dict)

    def note_evaluation(self, loss: float, tokens: int) -> None:
        # Losses on different samples of the validation data cannot be compared.
        to_beat = self.best_val_loss if tokens == self.evaluated_tokens else None
        self.evaluations_since_best += 1
        if to_beat is None or loss < to_beat:
            self.best_step, self.best_val_loss, self.evaluations_since_best = self.step, loss, 0
        self.evaluated_tokens, self.awaiting_evaluation = tokens, None

    def is_finished(self, steps: int, patience: int | None) -> bool:
        is_out_of_patience = patience is not None and self.evaluations_since_best >= patience
        return (self.step == steps or is_out_of_patience) and not self.awaiting_evaluation


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _holds_only_its_own(checkpoint: Path) -> bool:
    try:
        written = read_versioned(checkpoint / PROGRESS_FILE, FORMAT_VERSION)["crc32"]
    except (DamagedFileError, FileNotFoundError):
        return False
    return {path.name for path in checkpoint.iterdir()} <= {PROGRESS_FILE, *written}


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of one run folder. Only the leader uses this."""

    run: Path
    keep: int

    def save(
        self,
        progress: Progress,
        files: dict[str, TensorStream],
        describe: Callable[[Path, Progress], None],
    ) -> None:
        def finite(stream: TensorStream) -> Iterator[tuple[str, Tensor]]:
            for name, tensor in stream.tensors:
                if not tensor.sum().isfinite():  # unlike a test of each number, takes no memory
                    raise self.diverged(f"{name} is not finite at step {progress.step}")
                yield name, tensor

        try:
            (self.run / CHECKPOINTS).mkdir(exist_ok=True)
            with atomic(target := checkpoint_folder(self.run, progress.step)) as folder:
                folder.mkdir()
                describe(folder, progress)
                for name, stream in files.items():
                    write_stream(folder / name, TensorStream(stream.shapes, finite(stream)))
                checksums = {path.name: _crc32(path) for path in sorted(folder.iterdir())}
                content = asdict(progress) | {"crc32": checksums}
                write_versioned(folder / PROGRESS_FILE, FORMAT_VERSION, content)
                if target.exists():  # saved before its evaluation; keep what was put there since
                    ours = shutil.ignore_patterns(PROGRESS_FILE, *checksums)
                    shutil.copytree(target, folder, symlinks=True, ignore=ours, dirs_exist_ok=True)
        except OSError as error:
            raise GraftError(
                f"could not save step {progress.step} in {self.run}: {error}. {self.fallback()}"
            ) from None
        self._rotate()

    def fallback(self) -> str:
        steps = checkpoint_steps(self.run)
        return f"The checkpoint of step {steps[-1]} is intact" if steps else "Nothing is saved yet"

    def diverged(self, what: str) -> GraftError:
        return GraftError(
            f"{what}; go on with a lower optimizer.lr and run.change_rates=true. {self.fallback()}"
        )

    def _read(self, step: int, *, verify: bool) -> Progress:
        folder = checkpoint_folder(self.run, step)
        try:
            content = read_versioned(folder / PROGRESS_FILE, FORMAT_VERSION)
            for name, checksum in content.pop("crc32").items():
                if verify and _crc32(folder / name) != checksum:
                    raise DamagedFileError(f"{folder / name} is truncated or damaged")
            return Progress(**content)
        except FileNotFoundError as error:
            raise DamagedFileError(f"{error.filename} is missing") from None

    def _rotate(self) -> None:
        steps = checkpoint_steps(self.run)
        newest = steps[-self.keep :]
        try:  # a run can go back to any of these, and then needs the best as it was then
            needed = {*newest, *(self._read(step, verify=False).best_step for step in newest)}
        except DamagedFileError:
            return  # what is older may be all there is to go back to
        for step in set(steps) - needed:
            folder = checkpoint_folder(self.run, step)
            if _holds_only_its_own(folder):
                shutil.rmtree(folder.rename(scratch_path(folder, "old")))

    def newest(self) -> Progress:
        """Where to go on from. Damaged checkpoints are set aside, never deleted."""
        for path in (self.run / CHECKPOINTS).glob(".*"):
            if LEFTOVER.fullmatch(path.name):
                shutil.rmtree(path)
        damaged: dict[int, DamagedFileError] = {}
        for step in reversed(checkpoint_steps(self.run)):
            try:
                progress = self._read(step, verify=True)
            except DamagedFileError as error:
                damaged[step] = error
                continue
            for later, problem in damaged.items():
                say(f"{problem}; going back to step {step}")
                folder = checkpoint_folder(self.run, later)
                count = len(list(folder.parent.glob("damaged-*")))
                folder.rename(unused_path(folder.with_name(f"damaged-{count}-{folder.name}")))
            return progress
        if damaged:
            raise GraftError(
                f"{damaged[max(damaged)]}, and there is no intact checkpoint before it"
            )
        return Progress()

    def published_step(self) -> int | None:
        """The step that the run's result holds, if it has one."""
        result = self.run / RESULT
        if not result.exists():
            return None
        if not (result / STEP_FILE).is_file():
            raise GraftError(f"{result} was not written by this run: move it away")
        return int(read_versioned(result / STEP_FILE, FORMAT_VERSION)["step"])

    def publish(self, progress: Progress) -> int:
        """Make the best checkpoint, less its training state, the run's result. Returns its step."""
        step = progress.best_step or progress.step
        try:
            self._read(step, verify=True)
        except DamagedFileError as error:
            if step == progress.step:
                raise
            say(f"{error}; the result is the last step instead of the best")
            step = progress.step
        result, earlier = self.run / RESULT, self.published_step()
        if earlier == step:
            return step
        with atomic(result) as folder:
            left_out = shutil.ignore_patterns(OPTIMIZER_FILE, PROGRESS_FILE)
            shutil.copytree(checkpoint_folder(self.run, step), folder, ignore=left_out)
            write_versioned(folder / STEP_FILE, FORMAT_VERSION, {"step": step})
            if earlier is not None:  # adapters trained on it fit no other weights
                kept = result.rename(unused_path(self.run / f"{RESULT}-step-{earlier}"))
                say(f"the earlier result is now {kept}")
        return step
