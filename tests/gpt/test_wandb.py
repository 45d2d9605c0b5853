import json

import pytest
import wandb
from wandb_workspaces.workspaces import _api

from gpt.storage.run_folder import read_metrics
from gpt.train.logging.wandb_log import SAMPLES, SERIES, dashboard, save_dashboard
from gpt.train.resuming.checkpoints import Checkpoints
from tests.helpers import BIN, execute, run_pretrain


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    yield
    wandb.teardown()


def records_of(path):
    return [
        json.loads(line)
        for line in execute(BIN / "wandb", "leet", "inspect", "--json", path).stdout.splitlines()
    ]


def test_an_offline_run_has_every_series_under_one_id_across_a_resume(tmp_path, corpus):
    run = run_pretrain(tmp_path / "run", corpus, "wandb.offline=true")
    run_pretrain(run, corpus, "wandb.offline=true", "train.max_steps=10")
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2
    assert files[0].name == files[1].name
    records = [record for file in files for record in records_of(file)]
    history = [record["history"]["item"] for record in records if "history" in record]
    for logged, row in zip(history, read_metrics(run), strict=True):
        assert {key: logged[series] for key, series in SERIES.items() if series in logged} == {
            key: row[key] for key in SERIES if key in row
        }
    assert set(SERIES.values()) - set(history[-1]) == {"speed/mfu"}  # a CPU has no known peak
    assert history[-1][f"{SAMPLES}.nrows"] == 1
    assert "batch_tokens" in json.dumps(
        next(record["run"] for record in records if "run" in record)
    )


def test_without_a_login_it_goes_offline_instead_of_prompting(tmp_path, corpus, capsys):
    run = run_pretrain(tmp_path / "run", corpus, "wandb.project=graft")
    assert "not logged in" in capsys.readouterr().out
    assert any(run.glob("wandb/offline-run-*"))


def test_a_failure_is_reported_once_and_training_goes_on(tmp_path, monkeypatch, corpus, capsys):
    monkeypatch.setattr(wandb.Run, "log", lambda *_: 1 / 0)
    assert len(read_metrics(run_pretrain(tmp_path / "run", corpus, "wandb.offline=true"))) == 8
    assert capsys.readouterr().out.count("W&B could not log") == 1


def test_the_dashboard_has_a_panel_for_every_series():
    view = dashboard("team", "project")
    assert [section.name for section in view.sections] == [
        "train",
        "validation",
        "optimizer",
        "speed",
        "memory",
        "samples",
    ]
    sent = view._to_model().model_dump_json()
    assert all(series in sent for series in [*SERIES.values(), SAMPLES])


def test_after_a_crash_each_step_is_logged_once_and_the_run_is_marked_as_resumed(
    tmp_path, monkeypatch, corpus
):
    keys = [corpus, "wandb.offline=true", "train.checkpoint_every=3"]
    save = Checkpoints.save
    with monkeypatch.context() as crashing, pytest.raises(ZeroDivisionError):
        crashing.setattr(Checkpoints, "save", lambda *a: save(*a) if a[1].step < 6 else 1 / 0)
        run_pretrain(tmp_path / "run", *keys)
    run = run_pretrain(tmp_path / "run", *keys)
    first, second = map(records_of, sorted(run.glob("wandb/offline-run-*/*.wandb")))
    steps = [record["history"]["item"]["step"] for record in first + second if "history" in record]
    assert steps == list(range(1, 9))
    assert next(record["run"] for record in second if "run" in record)["resume"]


def test_a_project_gets_one_view_however_many_runs_it_has(monkeypatch):
    views = []

    def answer(api, query, variables):
        """W&B's two GraphQL calls for views."""
        if "upsertView" in query:
            views.append(variables | {"id": str(len(views))})
            return {"upsertView": {"view": views[-1]}}
        wanted = variables["name"], variables["viewName"]
        found = [{"node": view} for view in views if (view["projectName"], view["name"]) == wanted]
        return {"project": {"allViews": {"edges": found}}}

    monkeypatch.setattr(wandb, "Api", lambda: None)
    monkeypatch.setattr(_api, "app_url", lambda: "http://127.0.0.1:9")
    monkeypatch.setattr(_api, "execute_graphql", answer)
    urls = [save_dashboard("team", project) for project in ("one", "one", "two")]
    assert [view["projectName"] for view in views] == ["one", "two"]
    assert urls[0] == urls[1] != urls[2]
