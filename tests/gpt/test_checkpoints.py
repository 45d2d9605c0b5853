import json
import math
import os
import resource
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from gpt.errors import GraftError, Interrupted
from gpt.model.store import open_model
from gpt.storage.files import locked
from gpt.storage.run_folder import checkpoint_folder, checkpoint_steps, read_metrics
from gpt.train.objectives import NextTokenObjective
from gpt.train.resuming.checkpoints import Progress
from gpt.train.sizing.workload import Workload
from gpt.train.step import TrainingEngine, import_deepspeed
from tests.helpers import curve, last_tensors, run_pretrain, run_sft, stored_weights

EVERY_TWO = "train.checkpoint_every=2"


def signal_during_step(monkeypatch, step, number):
    original, calls = TrainingEngine.step, []

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == step:
            os.kill(os.getpid(), number)
        return original(*arguments)

    monkeypatch.setattr(TrainingEngine, "step", signalled)


def assert_identical(run, other):
    assert curve(run) == curve(other)
    torch.testing.assert_close(last_tensors(run), last_tensors(other), atol=0, rtol=0)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, corpus):
    return run_pretrain(tmp_path_factory.mktemp("finished") / "run", corpus, EVERY_TWO)


@pytest.fixture
def run(tmp_path, finished):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_run_folder_holds_config_metrics_plot_checkpoints_and_no_pickle(finished):
    names = {path.name for path in finished.iterdir()}
    assert {"config.yaml", "metrics.jsonl", "loss.png", "checkpoints", "result"} <= names
    assert {path.suffix for path in finished.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    assert checkpoint_steps(finished) == [6, 8]
    rows = read_metrics(finished)
    assert [(row["step"], row["tokens"]) for row in rows] == [(n, 112 * n) for n in range(1, 9)]
    assert rows[-1]["val_bits_per_byte"] == pytest.approx(
        rows[-1]["val_loss"] / math.log(2), rel=0.01
    )


def test_the_resolved_config_is_a_recipe_for_the_same_run(graft, run):
    code, output, _ = graft("pretrain", "--config", run / "config.yaml", f"run.dir={run}")
    assert (code, output.split(":")[0]) == (0, "finished")


@pytest.mark.parametrize(
    ("number", "keys"),
    [
        (15, "model.dropout=0.2 train.eval_every=2"),
        (2, "optimizer.name=galore optimizer.galore_rank=4 zero.stage=3"),
        (15, "train.precision=bfloat16 train.micro_batch=2"),
    ],
)
def test_a_signal_saves_and_the_same_command_resumes_exactly(
    tmp_path, monkeypatch, corpus, number, keys
):
    unbroken = run_pretrain(tmp_path / "unbroken", corpus, *keys.split())
    signal_during_step(monkeypatch, 4, number)
    with pytest.raises(Interrupted):
        run_pretrain(tmp_path / "run", corpus, *keys.split())
    assert checkpoint_steps(tmp_path / "run")[-1] == 3
    assert open_model(tmp_path / "run").folder.name == "step-00000003"
    assert_identical(run_pretrain(tmp_path / "run", corpus, *keys.split()), unbroken)


@pytest.mark.parametrize(("call", "step"), [(6, 1), (18, 4), (39, 8)])
def test_a_signal_inside_a_step_or_an_evaluation_stops_at_the_next_pass(
    tmp_path, monkeypatch, corpus, call, step
):
    keys = [
        corpus,
        "train.micro_batch=2",
        "train.eval_every=4",
        "train.eval_tokens=128",
        "zero.stage=3",
    ]
    unbroken, original, calls = (
        run_pretrain(tmp_path / "unbroken", *keys),
        NextTokenObjective.loss,
        [],
    )

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*arguments)

    monkeypatch.setattr(NextTokenObjective, "loss", signalled)
    with pytest.raises(Interrupted):
        run_pretrain(tmp_path / "run", *keys)
    assert (len(calls), checkpoint_steps(tmp_path / "run")[-1]) == (call, step)
    assert_identical(run_pretrain(tmp_path / "run", *keys), unbroken)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_fp16_skips_overflows_and_resumes_with_its_loss_scale(
    tmp_path, monkeypatch, corpus, finished, stage
):
    # Both refuse fp16 on a CPU, though the arithmetic is there.
    accelerator = import_deepspeed(torch.device("cpu")).get_accelerator()
    monkeypatch.setattr(accelerator, "is_fp16_supported", lambda: True)
    monkeypatch.setattr(
        Workload, "fit_device", lambda self, _: self.fit(torch.float16, 1, "cpu", 2**40)
    )
    keys, original = [corpus, f"zero.stage={stage}"], NextTokenObjective.loss
    half = run_pretrain(tmp_path / "half", *keys)
    norms, expected = ([row["grad_norm"] for row in read_metrics(run)] for run in (half, finished))
    assert norms == pytest.approx(expected, rel=0.02)

    monkeypatch.setattr(NextTokenObjective, "loss", lambda *arguments: 20 * original(*arguments))
    unbroken = run_pretrain(tmp_path / "unbroken", *keys)
    counters = json.loads((checkpoint_folder(unbroken, 8) / "progress.json").read_text())[
        "counters"
    ]
    assert 0 < counters["optimizer_steps"] < 8
    signal_during_step(monkeypatch, 4, signal.SIGTERM)
    with pytest.raises(Interrupted):
        run_pretrain(tmp_path / "run", *keys)
    assert_identical(run_pretrain(tmp_path / "run", *keys), unbroken)


def test_rates_change_on_resuming_only_when_asked(run, corpus):
    keys = [corpus, "train.max_steps=10", "optimizer.lr=0.001"]
    with pytest.raises(GraftError, match=r"set run\.change_rates=true"):
        run_pretrain(run, *keys)
    assert read_metrics(run_pretrain(run, *keys, "run.change_rates=true"))[-1]["lr"] < 0.001
    with pytest.raises(GraftError, match=r"optimizer\.name"):
        run_pretrain(run, *keys, "run.change_rates=true", "optimizer.name=adamw")


def test_losses_on_different_validation_samples_are_not_compared():
    progress = Progress(step=1)
    progress.note_evaluation(2.0, tokens=100)
    progress.step = 2
    progress.note_evaluation(2.5, tokens=900)
    assert progress.best_step == 2


def test_fine_tuning_resumes_exactly(tmp_path, monkeypatch, sft_keys):
    keys = [*sft_keys, "lora.dropout=0.1", "data.limit=12"]
    unbroken = run_sft(tmp_path / "unbroken", *keys)
    signal_during_step(monkeypatch, 4, 15)
    with pytest.raises(Interrupted):
        run_sft(tmp_path / "run", *keys)
    assert_identical(run_sft(tmp_path / "run", *keys), unbroken)


def test_evaluating_leaves_dropout_on_and_changes_nothing(tmp_path, corpus, finished):
    seldom = run_pretrain(tmp_path / "seldom", corpus, "model.dropout=0.3")
    often = run_pretrain(tmp_path / "often", corpus, "model.dropout=0.3", "train.eval_every=3")
    seldom, often, without = (
        [row["loss"] for row in read_metrics(r)] for r in (seldom, often, finished)
    )
    assert seldom == often != without


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", lambda path: os.truncate(path, 500)),
        ("progress.json", lambda path: os.truncate(path, 0)),
        ("optimizer.safetensors", flip_last_byte),
        ("optimizer.safetensors", os.remove),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(
    run, finished, corpus, capsys, name, damage
):
    damage(checkpoint_folder(run, 8) / name)
    assert_identical(run_pretrain(run, corpus, EVERY_TWO), finished)
    (report,) = (
        line for line in capsys.readouterr().out.splitlines() if "going back to step 6" in line
    )
    assert f"step-00000008/{name}" in report


def test_a_run_with_no_intact_checkpoint_is_not_started_again(run, corpus):
    for step in (6, 8):
        os.truncate(checkpoint_folder(run, step) / "model.safetensors", 500)
    with pytest.raises(GraftError, match="no intact checkpoint"):
        run_pretrain(run, corpus)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(GraftError, match="finished run without its checkpoints"):
        run_pretrain(run, corpus)


def test_a_refused_write_loses_nothing(run, corpus):
    before, limits = last_tensors(run), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))  # the kernel's "no room"
    try:
        with pytest.raises(GraftError, match=r"could not save step 10 .* step 8 is intact"):
            run_pretrain(run, corpus, EVERY_TWO, "train.max_steps=12")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        "step-00000006",
        "step-00000008",
    ]
    torch.testing.assert_close(last_tensors(run), before, atol=0, rtol=0)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_non_finite_loss_never_reaches_a_checkpoint(tmp_path, monkeypatch, corpus, stage):
    original, calls = NextTokenObjective.loss, []

    def poisoned(*arguments):
        calls.append(None)
        return original(*arguments) * (math.nan if len(calls) == 3 else 1)

    monkeypatch.setattr(NextTokenObjective, "loss", poisoned)
    with pytest.raises(GraftError, match=r"not finite by step 4.*step 2 is intact"):
        run_pretrain(tmp_path, corpus, EVERY_TWO, "train.log_every=100", f"zero.stage={stage}")
    assert checkpoint_steps(tmp_path) == [2]


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("model.layers=2", "model.layers was 3 and is now 2"),
        ("optimizer.name=adamw", "optimizer.name"),
        ("optimizer.lr=0.5", "optimizer.lr"),
        ("data.max_tokens=9000", "data.fingerprint"),
        ("train.batch_tokens=64", "train.batch_tokens"),
        ("run.seed=1", "run.seed"),
        ("train.max_steps=4", "past the 4"),
    ],
)
def test_another_run_is_refused_and_touches_nothing(run, corpus, key, named):
    def contents():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(GraftError, match=named):
        run_pretrain(run, corpus, key)
    assert contents() == before


def test_a_folder_that_is_in_use_or_is_not_a_run_is_refused(tmp_path, corpus):
    with locked(tmp_path), pytest.raises(GraftError, match="in use"):
        run_pretrain(tmp_path, corpus)
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(GraftError, match="not empty"):
        run_pretrain(tmp_path, corpus)


def test_a_finished_run_is_extended_or_continued_on_new_data(tmp_path, run, corpus):
    before, fingerprint = read_metrics(run), open_model(run).fingerprint
    extended = read_metrics(run_pretrain(run, corpus, "train.max_steps=30"))
    assert extended[:8] == before
    assert (
        open_model(run / "result-step-8").fingerprint == fingerprint != open_model(run).fingerprint
    )
    assert extended[-1]["val_loss"] < before[-1]["val_loss"]
    (tmp_path / "new.txt").write_text("the function returns a list. " * 200)
    continued = run_pretrain(
        tmp_path / "next", f"data.path={tmp_path}/new.txt", f"model.base={run}"
    )
    assert curve(continued)[0] < before[0]["loss"] - 1


def test_the_best_checkpoint_is_kept_and_is_the_result_and_patience_stops(
    tmp_path, monkeypatch, corpus
):
    losses = iter([900.0, 500.0, 600.0, 700.0, 800.0, 900.0])
    monkeypatch.setattr(TrainingEngine, "summed_loss", lambda *_: torch.tensor(next(losses)))
    run = run_pretrain(
        tmp_path, corpus, "train.eval_every=1", "train.checkpoint_every=1", "train.patience=4"
    )
    assert checkpoint_steps(run) == [2, 5, 6]
    assert json.loads((checkpoint_folder(run, 6) / "progress.json").read_text())["best_step"] == 2
    best = load_file(checkpoint_folder(run, 2) / "model.safetensors")
    torch.testing.assert_close(stored_weights(run), best, atol=0, rtol=0)


def test_running_out_of_memory_names_the_keys_to_change(tmp_path, monkeypatch, corpus):
    monkeypatch.setattr(NextTokenObjective, "loss", lambda *_: torch.empty(2**60))
    with pytest.raises(GraftError, match=r"out of memory: try train\.micro_batch=3, or train\.act"):
        run_pretrain(tmp_path, corpus)
