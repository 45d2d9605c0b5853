"""A task in one local file."""

import json
import os
from dataclasses import replace

import pytest

import graft as api
from adapters import plugins
from adapters.manifest import read_manifest
from launch.cli import app
from launch.pipeline import Pipeline
from tests.helpers import ROOT, SFT_RECIPE, write_jsonl

SOURCE = (ROOT / "docs/example-plugin/graft_sentiment.py").read_text()


@pytest.fixture(autouse=True)
def sft(tmp_path, monkeypatch, base):
    """The command that trains on mood.py."""
    monkeypatch.setattr(plugins, "_from_files", {})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mood.py").write_text(SOURCE)
    write_jsonl(tmp_path / "a.jsonl", [{"review": f"Film {n}.", "label": "ok"} for n in range(20)])
    keys = ["task=./mood.py", "data.path=a.jsonl", f"model.base={base}", "train.max_steps=1"]
    return ["sft", "--config", SFT_RECIPE, "run.dir=run", *keys]


def test_an_adapter_has_its_task_only_where_the_user_names_the_file(graft, tmp_path, base, sft):
    def afresh(*command):
        plugins._from_files.clear()
        return graft(*command)

    assert afresh("plan", *sft[1:])[0] == afresh(*sft)[0] == 0
    manifest = read_manifest(result := tmp_path / "run/result")
    assert manifest.task == "mood"
    assert not [*tmp_path.glob("run/**/*.py")]
    scoring = ["eval", base, "--adapter=run", "--data=run/test.jsonl", "--json"]
    assert "accuracy" in json.loads(afresh(*scoring, "--task=./mood.py")[1])
    generate = ["generate", base, "Fine.", "--adapter=run"]
    assert afresh(*generate, "--task-file=mood.py")[0] == 0
    plugins._from_files.clear()
    assert api.load(base, "run", task_files="mood.py").adapters == ["run"]
    for name in ("mood", "mood.py", "./mood.py", str(tmp_path / "mood.py")):
        replace(manifest, task=name).write(result)
        assert "take that as --task-file" in afresh(*generate)[2]
        assert not plugins._from_files


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("class Sentiment(Task):", "class Sentiment(Task)", "mood.py, line 8: expected ':'"),
        ("lines=4", "rows=4", "mood.py, line 10: TypeError"),
        ('fields.text("review")', "{}[0]", "line 1: not a usable example (mood.py, line 21: KeyE"),
        ('fields.text("review")', "reveiw", "mood.py, line 21: NameError"),
        ("(Task)", "", "must define one subclass of Task, not 0"),
        ("def score", "def scores", "abstract method"),
        ("columns =", "fields =", "has no `columns`"),
    ],
)
def test_a_mistake_in_the_file_names_its_line(graft, tmp_path, sft, old, new, cause):
    (tmp_path / "mood.py").write_text(SOURCE.replace(old, new))
    code, _, errors = graft(*sft, "--dry-run")
    assert (code, errors.count("\n")) == (1, 1)
    assert cause in errors


def test_a_file_cannot_take_the_name_of_an_installed_task(graft, tmp_path, sft):
    (tmp_path / "qa.py").write_text(SOURCE)
    assert "rename the file" in graft(*sft, "task=qa.py", "--dry-run")[2]
    assert "other.py: no such file" in graft(*sft, "task=other.py", "--dry-run")[2]


@pytest.mark.slow
def test_a_pipeline_answers_again_when_the_file_changes(tmp_path, capsys, base, sft):
    answering = f"generate {base} --adapter run --task-file mood.py --input a.jsonl --out b.csv"
    stages = {"tune": " ".join(sft), "answer": answering}
    (tmp_path / "p.yaml").write_text(json.dumps({"dir": "p", "gpus": 1, "stages": stages}))
    for change, skipped in (False, 0), (False, 2), (True, 0):
        if change:
            os.utime("mood.py", (0, 0))
        Pipeline(app, "p.yaml").work()
        assert capsys.readouterr().out.count("finished before") == skipped
    assert (tmp_path / "b.csv").read_text() == (tmp_path / "b.csv.old-1").read_text()
