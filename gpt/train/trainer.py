"""The one training loop."""

import math
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from threading import current_thread, main_thread

import torch
from safetensors import safe_open
from torch import Tensor

from gpt.config import RunConfig
from gpt.data.batches import Batch, Row, collate, deal, passes_needed
from gpt.data.order import draw
from gpt.data.shortlist import EXACT_SHARE, draw_shortlist
from gpt.errors import GraftError, Interrupted
from gpt.files import locked, write_text
from gpt.generate.engine import Engine, Request
from gpt.generate.sampling import Sampling
from gpt.model.loss import Shortlist
from gpt.model.store import read_tensors
from gpt.run_folder import IDENTITY_FILE, RESULT, checkpoint_folder
from gpt.train.checkpoints import OPTIMIZER_FILE, Checkpoints, Progress
from gpt.train.engine import TrainingEngine
from gpt.train.identity import claim_run
from gpt.train.job import Job
from gpt.train.monitor import Monitor, say
from gpt.train.schedule import rate_factor
from gpt.train.sizing import Workload, explaining_out_of_memory
from gpt.train.world import World, join_world


@dataclass(frozen=True)
class Step:
    batches: list[Batch]
    """This rank's share."""
    tokens: int
    target_count: int


def train(build_job: Callable[[], Job], config: RunConfig) -> Progress:
    """Train the job in `config.run.dir`, going on from its newest checkpoint if it has one."""
    with ExitStack() as cleanup, explaining_out_of_memory(config):
        world = join_world()
        with world.together():
            job = build_job()
        trainer = Trainer(job, config, world, cleanup)
        if not trainer.finished:
            trainer.run(trainer.start_engine())
        world.on_leader(trainer.publish)
        return trainer.progress


class Trainer:
    def __init__(self, job: Job, config: RunConfig, world: World, cleanup: ExitStack) -> None:
        self.job, self.config, self.world, self.cleanup = job, config, world, cleanup
        self.folder = config.run.dir
        self.checkpoints = Checkpoints(self.folder, config.train.keep_checkpoints, say)
        self.workload = Workload(job.model, job.sequence_length, job.from_scratch, config)
        self.execution = self.workload.fit_device(world)
        self.compiled = self.workload.worth_compiling(job, world.device)
        self.run_id, self.progress = world.on_leader(self._open_folder)
        if world.any(not (self.folder / IDENTITY_FILE).exists()):
            raise GraftError(f"run.dir must be a folder that all machines share: {self.folder}")
        if self.progress.step > job.steps:
            raise GraftError(
                f"{self.folder} is at step {self.progress.step}, past the {job.steps} asked for: "
                "raise train.max_steps or choose another run.dir"
            )

    def run(self, engine: TrainingEngine) -> None:
        job, settings, progress = self.job, self.config.train, self.progress
        monitor = Monitor(self.config, job, self.workload, self.execution, self.world)
        self.cleanup.callback(monitor.close)
        self.world.on_leader(lambda: monitor.start(self.run_id, progress))
        worst_loss = torch.zeros((), device=self.world.device)  # keeps a NaN until it is read

        with _catching_signals() as signals:
            for step in self._prefetched_steps():
                torch.manual_seed(draw(self.config.run.seed, progress.step, self.world.rank))
                factor = rate_factor(self.config.schedule, progress.step, job.steps)
                loss = engine.step(step.batches, step.target_count, factor)
                worst_loss = torch.maximum(worst_loss, loss)
                progress.step += 1
                progress.tokens += step.tokens

                stopping = self.world.any(bool(signals))
                evaluating = progress.step % settings.eval_every == 0 or progress.step == job.steps
                saving = progress.step % settings.checkpoint_every == 0 or stopping
                logging = progress.step % settings.log_every == 0 or progress.step == 1
                if not (evaluating or saving or logging):
                    continue
                mean_loss = self._read_loss(loss, worst_loss)
                row = monitor.measure(progress, mean_loss, factor, engine.grad_norm())
                samples = []
                if evaluating:
                    row["val_loss"] = self._evaluate(engine)
                    samples = self._sample()
                if evaluating or logging:
                    self.world.on_leader(lambda: monitor.record(row, samples))  # noqa: B023
                if saving or self.finished or progress.best_step == progress.step:
                    self._save(engine)
                if self.finished:
                    return
                if stopping:
                    say(f"saved step {progress.step}; run the same command to go on")
                    raise Interrupted(signals[0] if signals else signal.SIGTERM)
                monitor.restart_clock(progress)

    @property
    def finished(self) -> bool:
        patience = self.config.train.patience or math.inf
        return (
            self.progress.step == self.job.steps or self.progress.evaluations_since_best >= patience
        )

    def _open_folder(self) -> tuple[str, Progress]:
        self.cleanup.enter_context(locked(self.folder))
        learning = {
            "run": {"seed"},
            "train": {"batch_tokens", "sampled_softmax"},
            "optimizer": True,
            "schedule": True,
        }
        identity = self.job.identity | self.config.model_dump(mode="json", include=learning)  # type: ignore[arg-type]
        run_id = claim_run(self.folder, identity)
        for name, text in self.job.run_files.items():
            write_text(self.folder / name, text)
        return run_id, self.checkpoints.newest()

    def start_engine(self) -> TrainingEngine:
        job, model = self.job, self.job.model
        saved = checkpoint_folder(self.folder, self.progress.step)
        if self.progress.step:
            weights = read_tensors(saved / job.weights_file)
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    parameter.data = weights[job.stored_name(name)].clone()
        model.model.recompute_activations = self.config.train.activation_checkpointing
        if self.compiled:
            model.compile_blocks()
        groups = self.workload.groups(self.execution.dtype, self.world.size)
        engine = TrainingEngine(model, groups, self.config, self.execution, self.world)
        self.cleanup.enter_context(closing(engine))
        if self.progress.step:
            with safe_open(saved / OPTIMIZER_FILE, "pt") as state:
                engine.import_state(state.get_tensor, self.progress.counters)
        return engine

    def _my_batches(
        self, rows: list[Row], passes: int, shortlist: Shortlist | None = None
    ) -> Iterator[Batch]:
        for hand in deal(rows, passes * self.world.size)[self.world.rank :: self.world.size]:
            batch = replace(collate(hand), shortlist=shortlist)
            yield batch.map(Tensor.pin_memory) if self.world.device.type == "cuda" else batch

    def _shortlist(self, rows: list[Row], step: int) -> Shortlist | None:
        size, seed = self.workload.shortlist_size, draw(self.config.run.seed, step, "shortlist")
        if size is None or step + 1 > (1 - EXACT_SHARE) * self.job.steps:
            return None
        return draw_shortlist(rows, self.job.model.shape.embedding_rows, size, seed)

    def _prefetched_steps(self) -> Iterator[Step]:
        """Each remaining step's data, read while the step before it runs."""

        def load(index: int) -> Step:
            if self.world.device.type == "cuda":  # a new thread would pin through GPU 0
                torch.cuda.set_device(self.world.device)
            rows = self.job.feed.rows(index)
            batches = list(
                self._my_batches(rows, self.execution.passes, self._shortlist(rows, index))
            )
            return Step(batches, sum(r.length for r in rows), sum(r.target_count for r in rows))

        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(load, self.progress.step)
            for index in range(self.progress.step, self.job.steps):
                step, coming = coming.result(), reader.submit(load, index + 1)
                yield step

    def _read_loss(self, loss: Tensor, worst_loss: Tensor) -> float:
        mean, worst = self.world.stack(torch.stack((loss, worst_loss))).sum(0).tolist()
        if not math.isfinite(worst):
            raise self.checkpoints.diverged(f"the loss is not finite by step {self.progress.step}")
        return float(mean)

    def _evaluate(self, engine: TrainingEngine) -> float:
        rows, progress = self.job.feed.validation, self.progress
        tokens = sum(row.length for row in rows)
        passes = passes_needed(tokens, self.execution.micro_tokens, self.world.size)
        with self._uncompiled():
            loss = engine.summed_loss(self._my_batches(rows, passes))
        loss /= sum(row.target_count for row in rows)
        if not math.isfinite(loss):
            raise self.checkpoints.diverged(
                f"the validation loss is {loss} at step {progress.step}"
            )
        progress.evaluations_since_best += 1
        if progress.best_val_loss is None or loss < progress.best_val_loss:
            progress.best_step, progress.best_val_loss = progress.step, loss
            progress.evaluations_since_best = 0
        return loss

    def _sample(self) -> list[tuple[str, str]]:
        job, length = self.job, self.config.train.sample_tokens
        if not length:
            return []
        # Every rank makes the same number of passes, since at stage 3 each one gathers weights.
        sampling = Sampling(max_new_tokens=length, seed=self.config.run.seed)
        requests = [
            Request(p, sampling, slide=True, run_to_length=True) for p in job.sample_prompts
        ]
        sampler = Engine(
            job.model, job.tokenizer, context=job.sequence_length, device=self.world.device
        )
        with self._uncompiled():
            answers = sampler.complete(requests)
        prompts = ([t for t in p if t != job.tokenizer.end_id] for p in job.sample_prompts)
        return [(job.tokenizer.decode(p), a.text) for p, a in zip(prompts, answers, strict=True)]

    def _uncompiled(self) -> AbstractContextManager[object]:
        """For passes whose shapes keep changing, each of which would be compiled anew."""
        return torch.compiler.set_stance("force_eager") if self.compiled else nullcontext()

    def _save(self, engine: TrainingEngine) -> None:
        weights, state = engine.export_tensors()
        self.progress.counters = engine.export_counters()
        stored = {self.job.stored_name(name): value for name, value in weights.items()}
        files = {self.job.weights_file: stored, OPTIMIZER_FILE: state}
        self.world.on_leader(lambda: self.checkpoints.save(self.progress, files, self.job.describe))

    def publish(self) -> None:
        step = self.checkpoints.publish(self.progress)
        score = f" (val loss {self.progress.best_val_loss:.4f})" * (step == self.progress.best_step)
        say(f"finished: {self.folder / RESULT} holds step {step}{score}")


@contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """Note SIGTERM and Ctrl-C instead of dying, so that the step can end and be saved."""
    received: list[int] = []
    caught = (signal.SIGTERM, signal.SIGINT) if current_thread() is main_thread() else ()
    before = {number: signal.signal(number, lambda n, _: received.append(n)) for number in caught}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
