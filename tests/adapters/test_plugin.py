import json
import sys
from contextlib import closing
from types import SimpleNamespace

import gradio
import pytest

from adapters.answering.assistant import Assistant
from serve.hot_swap import AdapterWatcher
from serve.page.chat import ChatTab
from tests.helpers import ROOT, SFT_RECIPE, execute, run_sft, write_jsonl


@pytest.mark.slow
def test_an_installed_package_adds_its_task_to_sft_eval_and_the_page(
    graft, tmp_path, monkeypatch, base
):
    records = [{"Review": f"Film {n} was fine.", "label": "positive"} for n in range(30)]
    path = write_jsonl(tmp_path / "reviews.jsonl", records)
    keys = ["task=sentiment", f"data.path={path}", f"model.base={base}"]
    assert (
        "no task called sentiment"
        in graft("sft", "--config", SFT_RECIPE, "--dry-run", "run.dir=x", *keys)[2]
    )

    execute(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--target",
        tmp_path / "site",
        ROOT / "docs" / "example-plugin",
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    run = run_sft(tmp_path / "run", *keys)
    output = graft(
        "eval", base, "--task=sentiment", "--data", run / "test.jsonl", "--adapter", run, "--json"
    )[1]
    assert {"accuracy", "accuracy_stderr", "loss"} <= json.loads(output).keys()
    with (
        closing(AdapterWatcher(Assistant(base), run, None, pytest.fail)) as watcher,
        gradio.Blocks(),
    ):
        tab = ChatTab(watcher, SimpleNamespace(engine=watcher.assistant.engine))
        assert tab.show_controls("run")[tab.boxes[-1]]["label"] == "Review"
        assert watcher.catalog.pick("auto", "Film 99 was fine.", can_search=False).name == "run"
