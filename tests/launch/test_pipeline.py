import os
import re
import shutil
import signal
import subprocess

import pytest
import yaml

from adapters.retrieval.index import Index
from gpt.recipes import shipped_recipes
from gpt.storage.run_folder import checkpoint_steps, read_metrics
from launch.cli import app
from launch.pipeline import Pipeline
from launch.toy_data import toy_records
from tests.helpers import GRAFT, PRETRAIN_RECIPE, SFT_RECIPE, write_jsonl
from tests.serving import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def pipeline(tmp_path, corpus):
    examples = write_jsonl(tmp_path / "my qa.jsonl", toy_records("qa", 100))
    stages = {
        "tokens": "prepare {text} --out {dir}/tokens --tokenizer char",
        "base": f"pretrain --config {PRETRAIN_RECIPE} run.dir={{dir}}/base "
        "data.path={dir}/tokens model.context=112 "
        "model.layers=1 train.max_steps=30 train.checkpoint_every=2",
        "qa": f"sft --config {SFT_RECIPE} run.dir={{dir}}/qa data.path={{examples}} "
        "model.base={dir}/base train.max_steps=30 train.checkpoint_every=2",
        "scores": "eval {dir}/base --task qa --adapter {dir}/qa --with-base "
        "--data {dir}/qa/test.jsonl",
        "page": "serve {dir}/base --adapters {dir}/qa",
    }
    values = {"text": corpus.partition("=")[2], "examples": str(examples)}
    content = {"dir": str(tmp_path / "a run"), "vars": values, "stages": stages}
    (tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return tmp_path / "pipeline.yaml"


def begun(output):
    return re.findall(r"^== (\w+): graft", output, re.MULTILINE)


def test_killed_in_each_stage_it_finishes_and_repeats_no_finished_one(graft, pipeline):
    folder = pipeline.with_name("a run")
    for earlier, victim in (
        ([], "tokens"),
        (["tokens"], "base"),
        (["base"], "qa"),
        (["qa"], "scores"),
    ):
        output = ""
        with subprocess.Popen(
            [GRAFT, "run", pipeline], stdout=subprocess.PIPE, text=True
        ) as process:
            while victim not in begun(output):
                output += (line := process.stdout.readline())
                assert line, output
            if victim in ("base", "qa"):
                wait_until(lambda run=folder / victim: checkpoint_steps(run))
            os.kill(process.pid, signal.SIGKILL)
        assert begun(output) == [*earlier, victim]
        assert ("resuming from step" in output) == (victim in ("qa", "scores"))
    assert begun(graft("run", pipeline, "--no-serve")[1]) == ["scores"]
    assert [row["step"] for row in read_metrics(folder / "qa")] == list(range(1, 31))
    report = (folder / "report.md").read_text()
    assert all(part in report for part in ("(base/loss.png)", "| f1 |", "reference: ", "| all |"))
    assert begun(graft("run", pipeline, "--no-serve")[1]) == []
    write_jsonl(pipeline.with_name("my qa.jsonl"), toy_records("qa", 100))
    assert begun(graft("run", pipeline, "--no-serve")[1]) == ["qa", "scores"]


def test_ctrl_c_finishes_no_stage_and_what_is_done_again_takes_later_ones_along(
    graft, monkeypatch, tmp_path, base
):
    (tmp_path / "a.txt").write_text("Bees.")
    stages = {"find": "index *.txt --out found", "copy": f"export {base} --format space --out copy"}
    (tmp_path / "p.yaml").write_text(
        yaml.safe_dump({"dir": ".", "stages": stages}, sort_keys=False)
    )
    monkeypatch.chdir(tmp_path)
    assert [begun(graft("run", "p.yaml")[1]) for _ in range(2)] == [["find", "copy"], []]
    (tmp_path / "b.txt").write_text("Wasps.")
    with monkeypatch.context() as interrupting:
        interrupting.setattr(Index, "of", lambda _: signal.raise_signal(signal.SIGINT))
        assert graft("run", "p.yaml")[0] == 130
    assert begun(graft("run", "p.yaml")[1]) == ["find", "copy"]
    shutil.rmtree("found")
    assert begun(graft("run", "p.yaml")[1]) == ["find", "copy"]
    assert sorted(path.name for path in tmp_path.glob("copy*")) == [
        "copy",
        "copy.old-1",
        "copy.old-2",
    ]


def test_training_stages_run_on_as_many_ranks_as_asked(capfd, pipeline):
    Pipeline(app, str(pipeline), ["gpus=2", "stages.qa=null", "stages.scores=null"]).work()
    assert " on 2 x " in capfd.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.scores=eval {dir}/base --task qa", "stage scores: give --data"),
        ("stages.qa=sft --config lora-qa lora.rnak=2", "did you mean lora.rank"),
        ("stages.qa=rm -r {dir}", "must begin with a command"),
        ("stages.qa=index {nowhere} --out x", "{nowhere} is not one of the vars"),
        ("stages.late=index . --out x", "must be the last"),
    ],
)
def test_a_slip_in_any_stage_is_found_before_the_first_starts(graft, pipeline, override, message):
    assert message in graft("run", pipeline, override)[2]
    assert not pipeline.with_name("a run").exists()


@pytest.mark.parametrize("name", shipped_recipes("pipelines"))
def test_shipped_pipelines_train_score_and_serve(name):
    assert {"sft", "eval", "serve"} <= {stage.command for stage in Pipeline(app, name).stages}
