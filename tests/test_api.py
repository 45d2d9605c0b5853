"""`import graft`, as a notebook would use it."""

import json
import re
import signal
import sys

import datasets
import numpy as np
import pandas as pd
import pytest

import graft as api
from adapters.tuning.in_memory import as_file
from gpt.storage.run_folder import checkpoint_steps
from launch.toy_data import toy_records
from tests.gpt.test_checkpoints import signal_during_step
from tests.helpers import GRAFT, PRETRAIN_RECIPE, ROOT, SFT_RECIPE, curve, execute, run_sft
from tests.serving import peft_adapter


def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("Box 12 is red. Which box? " * 400)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S):
        exec(code, names)
    assert names["scores"]["examples"] == 10
    assert names["model"].adapters == ["qa"]
    assert [type(text) for text in (*names["texts"], names["reply"])] == [str] * 3
    output, errors = capsys.readouterr()
    assert output.endswith(names["answer"])
    assert " steps" in errors, "a progress bar"


def test_examples_in_memory_train_as_their_file_does(tmp_path, base, sft_keys):
    expected, rows = curve(run_sft(tmp_path / "file", *sft_keys)), toy_records("qa", 100)
    as_arrays = [{k: np.array(v) if isinstance(v, list) else v for k, v in r.items()} for r in rows]
    for number, examples in enumerate((rows, datasets.Dataset.from_list(rows), as_arrays)):
        keys = {"model.base": base, "run.dir": tmp_path / str(number)}
        assert curve(api.sft(SFT_RECIPE, keys, examples=examples)) == expected


def test_answers_and_scores_are_the_commands(graft, tmp_path, base, sft_keys):
    for seed, name in enumerate("ab"):
        peft_adapter(base, tmp_path / name, seed)
    model, settings = api.load(base, tmp_path, dtype="float32"), {"max_new_tokens": 9}
    settings["temperature"] = 0
    options = ["--temperature=0", "--max-new-tokens=9", "--dtype=float32", "--adapter"]
    expected = [graft("generate", base, text, *options, tmp_path / "b")[1][:-1] for text in "xy"]
    assert model.generate(["x", "y"], "b", **settings) == expected
    assert model.generate("x", "a", **settings) != expected[0]
    assert model.chat([{"role": "user", "content": "y"}], "b", **settings) == expected[1]
    next(model.stream("given up", "a"))
    assert "".join(model.stream("x", "b", **settings)) == expected[0]
    data = sft_keys[0].partition("=")[2]
    printed = graft("eval", base, "--task=qa", "--data", data, "--limit=5", "--json")[1]
    assert api.evaluate(base, "qa", toy_records("qa", 100), limit=5) == json.loads(printed)


def test_a_data_frame_and_its_missing_values_are_examples():
    frame = pd.DataFrame({"answer": pd.array([1, None]), "day": pd.to_datetime([None, None])})
    expected = as_file([{"answer": 1, "day": None}, {"answer": None, "day": None}])
    assert as_file(frame) == expected
    assert as_file([{"answer": 1, "day": pd.NaT}, {"answer": pd.NA, "day": np.nan}]) == expected


def test_open_streams_do_not_disturb_each_other(base):
    model, settings = api.load(base, dtype="float32"), {"max_new_tokens": 9, "temperature": 0}
    expected = model.generate(["x", "y"], **settings)
    given_up, paused, other = (model.stream(text, **settings) for text in "zxy")
    _, first, second = next(given_up), next(paused), next(other)
    given_up.close()
    assert second + "".join(other) == expected[1]
    assert model.generate("x", **settings) == expected[0]
    assert first + "".join(paused) == expected[0]


def test_settings_and_messages_may_be_written_as_in_other_libraries(base):
    model, settings = api.load(base), {"max_new_tokens": np.int64(9), "seed": np.int64(1)}
    whole = model.generate("x", **settings)
    assert model.generate("x", stop=f"{whole[1]} never comes", **settings) == whole
    assert model.chat(({"role": "user", "content": "x"},), **settings) == whole


def test_ctrl_c_saves_and_the_same_call_resumes(tmp_path, monkeypatch, corpus):
    keys = {"run.dir": tmp_path, "data.path": corpus.partition("=")[2]}
    signal_during_step(monkeypatch, 4, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        api.pretrain(PRETRAIN_RECIPE, keys)
    assert checkpoint_steps(tmp_path) == [3]
    assert checkpoint_steps(api.pretrain(PRETRAIN_RECIPE, keys)) == [3, 8]


def test_mistakes_are_exceptions_that_name_their_cause(tmp_path, base):
    model = api.load(base)
    for call, cause in (
        (lambda: api.pretrain("demo-base", {"train.max_step": 1}), "did you mean train.max_steps"),
        (lambda: api.sft("lora-qa", examples={"train": []}), "example 1 is a str"),
        (lambda: api.load(base, {"auto": tmp_path}), "reserved"),
        (lambda: api.load(base, tmp_path), "holds no"),
        (lambda: model.generate("a", "qa"), "there is no model 'qa'"),
        (lambda: model.generate("a", max_tokens=3), "max_tokens is not one of"),
        (lambda: model.generate("a", max_new_tokens=2.5), "max_new_tokens: .* integer"),
        (lambda: api.evaluate(base, "qa", [], limit=0), "limit must be at least 1"),
        (lambda: model.chat([{"role": "system", "content": "a"}]), "no message from the user"),
    ):
        with pytest.raises(api.GraftError, match=cause):
            call()
    assert model.generate([]) == []


def test_importing_loads_no_torch_and_the_command_has_a_version():
    execute(sys.executable, "-c", "import sys, graft; assert 'torch' not in sys.modules")
    assert re.fullmatch(r"graft \d+\.\d+\.\d+\n", execute(GRAFT, "--version").stdout)
