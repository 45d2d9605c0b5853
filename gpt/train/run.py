"""A run from start to end: claim its folder, resume if it can, train, and publish the result."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

from gpt.config import RunConfig
from gpt.errors import GraftError
from gpt.notes import say
from gpt.storage.files import locked
from gpt.storage.outputs import write_output
from gpt.storage.run_folder import IDENTITY_FILE, RESULT, checkpoint_folder
from gpt.storage.tensors import lazy_tensors
from gpt.train.compiling import varlen_is_right
from gpt.train.job import Job
from gpt.train.loader import Loader
from gpt.train.logging.monitor import Monitor
from gpt.train.ranks.watchdog import Watchdog
from gpt.train.ranks.world import World, join_world
from gpt.train.resuming.checkpoints import OPTIMIZER_FILE, Checkpoints, Progress
from gpt.train.resuming.identity import claim_run
from gpt.train.sizing.execution import Execution
from gpt.train.sizing.workload import Workload, explaining_out_of_memory
from gpt.train.step import TrainingEngine
from gpt.train.trainer import Trainer


def train(build_job: Callable[[], Job], config: RunConfig) -> Progress:
    world = join_world()
    with Watchdog(world) as watchdog, ExitStack() as cleanup, watchdog.reporting():
        with world.together():
            job = build_job()
        workload = Workload(job.model, job.sequence_length, job.from_scratch, config, job.packed)
        execution = workload.fit_device(world)
        with explaining_out_of_memory(workload, execution, world.device.type):
            return _run(job, workload, execution, world, cleanup)


def _run(
    job: Job, workload: Workload, execution: Execution, world: World, cleanup: ExitStack
) -> Progress:
    config, folder = workload.config, workload.config.run.dir
    checkpoints = Checkpoints(folder, config.train.keep_checkpoints)
    world.on_leader(lambda: cleanup.enter_context(locked(folder)))
    run_id, progress = world.on_leader(lambda: _open_folder(job, config, checkpoints))
    if world.largest(not (folder / IDENTITY_FILE).exists()):
        raise GraftError(f"run.dir must be a folder that all machines share: {folder}")

    if not progress.is_finished(job.steps, config.train.patience):
        if execution.varlen and not varlen_is_right(job.model.shape, execution.dtype, world.device):
            execution = replace(execution, varlen=False, captured=False)
        compiled = workload.worth_compiling(job.steps, execution, world.device)
        execution = replace(execution, compiled=compiled)
        engine = _start_engine(job, workload, execution, progress, world)
        cleanup.enter_context(closing(engine))
        monitor = Monitor(config, job, workload, execution, world)
        cleanup.callback(monitor.wandb.finish)
        world.on_leader(lambda: monitor.start(run_id, progress))
        loader = Loader(job, execution, world, config.run.seed, workload.shortlist_size)
        Trainer(job, config, world, engine, loader, monitor, checkpoints, progress).run()

    step = world.on_leader(lambda: checkpoints.publish(progress))
    score = f" (val loss {progress.best_val_loss:.4f})" if step == progress.best_step else ""
    say(f"finished: {folder / RESULT} holds step {step}{score}")
    return progress


def _open_folder(job: Job, config: RunConfig, checkpoints: Checkpoints) -> tuple[str, Progress]:
    run_id, progress = claim_run(job.identity, config), checkpoints.newest()
    if progress.step > job.steps:
        raise GraftError(
            f"{config.run.dir} is at step {progress.step}, past the {job.steps} asked for: "
            "raise train.max_steps or choose another run.dir"
        )
    checkpoints.published_step()  # someone else's `result` is refused now, not after training
    inputs = config.model_dump()["data"]["path"]
    for name, text in job.run_files.items():
        write_output(config.run.dir / name, text, say, inputs=inputs)
    return run_id, progress


def _start_engine(
    job: Job, workload: Workload, execution: Execution, progress: Progress, world: World
) -> TrainingEngine:
    config, model = workload.config, job.model
    saved = checkpoint_folder(config.run.dir, progress.step)
    if progress.step:
        stored = lazy_tensors(saved / job.weights_file)
        trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        job = replace(job, weights=job.weights | {n: stored[job.stored_name(n)] for n in trained})
    model.model.recompute_activations = config.train.activation_checkpointing
    groups = workload.groups(execution.dtype, world.size)
    engine = TrainingEngine(job, groups, config, execution, world)
    if progress.step:
        state = lazy_tensors(saved / OPTIMIZER_FILE)
        engine.import_state(lambda name: state[name].read(), progress.counters)
    return engine
