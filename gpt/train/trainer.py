"""The one training loop."""

import math
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from gpt.config import RunConfig
from gpt.data.order import draw
from gpt.errors import GraftError, Interrupted
from gpt.generate.engine import Engine
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling
from gpt.notes import progress_bar, say
from gpt.storage.run_folder import checkpoint_folder
from gpt.train.job import Job
from gpt.train.loader import Loader, Step
from gpt.train.logging.monitor import Metrics, Monitor
from gpt.train.optim.schedule import rate_factor
from gpt.train.ranks.signals import StopSignals
from gpt.train.ranks.world import World
from gpt.train.resuming.checkpoints import OPTIMIZER_FILE, Checkpoints, Progress
from gpt.train.sizing.execution import SAMPLE_CONTEXT
from gpt.train.step import TrainingEngine


@dataclass
class Trainer:
    job: Job
    config: RunConfig
    world: World
    engine: TrainingEngine
    loader: Loader
    monitor: Monitor
    checkpoints: Checkpoints
    progress: Progress

    def __post_init__(self) -> None:
        self.signals = StopSignals(self.world)
        self.worst_loss = torch.zeros((), device=self.world.device)  # keeps a NaN until it is read

    def run(self) -> None:
        progress, steps = self.progress, self.loader.steps(self.progress.step)
        with self.signals.caught(), progress_bar(self.job.steps, "steps", progress.step) as bar:
            try:
                if progress.awaiting_evaluation:
                    self._evaluate(progress.awaiting_evaluation)
                while not progress.is_finished(self.job.steps, self.config.train.patience):
                    self._take(next(steps))
                    bar.update()
            except Interrupted:
                self._stop()
                raise

    def _take(self, step: Step) -> None:
        settings, progress = self.config.train, self.progress
        # With dropout seeded by the step, a checkpoint needs no random state.
        torch.manual_seed(draw(self.config.run.seed, progress.step, self.world.rank))
        factor = rate_factor(self.config.schedule, progress.step, self.job.steps)
        loss = self.engine.step(self.signals.watch(step.batches), step.target_count, factor)
        self.worst_loss = torch.maximum(self.worst_loss, loss)
        progress.step += 1
        progress.tokens += step.tokens

        evaluating = progress.step % settings.eval_every == 0 or progress.step == self.job.steps
        logging = progress.step % settings.log_every == 0 or progress.step == 1
        if evaluating or logging:  # only here does the host wait for the GPU
            total = self._summed(loss)
            row = self.monitor.measure(progress, total, factor, self.engine.grad_norm())
            if evaluating:
                self._evaluate(row)
            else:
                self._record(row, [])
        if progress.step % settings.checkpoint_every == 0 and not evaluating:
            self._save()

    def _summed(self, loss: Tensor) -> float:
        """The sum of the ranks' parts, provided that every loss so far was finite."""
        total, worst = self.world.stack(torch.stack((loss, self.worst_loss))).sum(0).tolist()
        if not math.isfinite(worst + total):
            raise self.checkpoints.diverged(f"the loss is not finite by step {self.progress.step}")
        return float(total)

    def _evaluate(self, row: Metrics) -> None:
        settings, progress = self.config.train, self.progress
        progress.awaiting_evaluation = row
        targets = sum(example.target_count for example in self.job.feed.validation)
        with self._uncompiled():
            summed = self.engine.summed_loss(self.signals.watch(self.loader.validation()))
            loss = self._summed(summed) / targets
            samples = self._sample()
        progress.note_evaluation(loss, targets)
        self._record(row | {"val_loss": loss}, samples)
        if (
            progress.step == progress.best_step
            or progress.step % settings.checkpoint_every == 0
            or progress.is_finished(self.job.steps, settings.patience)
        ):
            self._save()

    def _uncompiled(self) -> AbstractContextManager[object]:
        """For passes whose shapes keep changing, each of which would be compiled anew."""
        is_compiled = self.engine.execution.compiled
        return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()

    def _sample(self) -> list[tuple[str, str]]:
        job, length = self.job, self.config.train.sample_tokens
        if not length:
            return []
        sampler = Engine(job.model, job.tokenizer, context=min(job.sequence_length, SAMPLE_CONTEXT))
        sampling = Sampling(max_new_tokens=length, seed=self.config.run.seed)
        # Every rank makes the same number of passes, since at stage 3 each one gathers weights.
        answers = sampler.complete(
            Request(prompt, sampling, slide=True, run_to_length=True)
            for prompt in job.sample_prompts
        )
        decode, end_id = job.tokenizer.decode, job.tokenizer.end_id
        return [(decode([t for t in a.request.prompt if t != end_id]), a.text) for a in answers]

    def _record(self, row: Metrics, samples: list[tuple[str, str]]) -> None:
        self.world.on_leader(lambda: self.monitor.record(row, samples))
        self.monitor.restart_clock(self.progress)

    def _save(self) -> None:
        self._summed(self.worst_loss)
        job, engine = self.job, self.engine
        self.progress.counters = engine.export_counters()
        files = {
            job.weights_file: engine.export_weights(job.stored_name),
            OPTIMIZER_FILE: engine.export_state(),
        }
        rest = chain.from_iterable(stream.tensors for stream in files.values())
        with self.world.together():
            try:
                if self.world.leads:
                    self.checkpoints.save(self.progress, files, job.describe)
            except GraftError:
                deque(rest, maxlen=0)  # or the other ranks would wait for the next gather
                raise
            deque(rest, maxlen=0)  # which is their part in the leader's gathering
        self.monitor.restart_clock(self.progress)

    def _stop(self) -> None:
        """A step that was under way has changed no weight yet, and is done again on resuming."""
        step = self.progress.step
        if step and not self.world.on_leader(checkpoint_folder(self.config.run.dir, step).exists):
            say(f"stopping: saving step {step}")
            self._save()
        say(f"stopped at step {step}; run the same command to go on")
