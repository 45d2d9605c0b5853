"""With `model.base`, a key of the shape is either true of the base or refused."""

import shutil

import pytest
import yaml

from gpt.storage.run_folder import checkpoint_steps
from tests.helpers import PRETRAIN_RECIPE, run_pretrain


@pytest.fixture(scope="module")
def old(tmp_path_factory, corpus):
    return run_pretrain(tmp_path_factory.mktemp("old") / "run", corpus, "train.max_steps=1")


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("model.layers=12", "model.layers is 12"),
        ("model.rope_theta=500", "model.rope_theta is 500"),
        ("model.context=112", "model.context is 112"),
        ("model.head_size=8", "model.head_size is 8"),
    ],
)
def test_what_the_base_does_not_have_is_refused(graft, tmp_path, corpus, old, key, named):
    for command, recipe in (("pretrain", old / "config.yaml"), ("plan", PRETRAIN_RECIPE)):
        keys = [corpus, f"model.base={old}", f"run.dir={tmp_path}/new", key]
        code, _, errors = graft(command, "--config", recipe, *keys)
        assert (code, named in errors) == (1, True), errors
    assert not (tmp_path / "new").exists()


def test_a_preset_asks_for_the_defaults_too(graft, tmp_path, corpus, old):
    (recipe := tmp_path / "a.yaml").write_text(f"model: {{preset: 124m, base: {old}}}")
    errors = graft("pretrain", "--config", recipe, corpus, f"run.dir={tmp_path}/new")[2]
    assert all(named in errors for named in ("model.layers is 12", "model.preset"))


def test_runs_go_on_from_one_another_with_their_recipes_and_saved_configs(
    graft, tmp_path, corpus, old
):
    (bare := tmp_path / "bare.yaml").write_text("train: {max_steps: 1, batch_tokens: 112}")
    for name, recipe, base, keys in (
        ("a", PRETRAIN_RECIPE, old, "model.context=8 model.dropout=0.1 model.head_size=22"),
        ("b", old / "config.yaml", old, ""),
        ("c", bare, old, ""),
        ("d", tmp_path / "c" / "config.yaml", tmp_path / "c", ""),
    ):
        places = [corpus, f"model.base={base}", f"run.dir={tmp_path / name}"]
        code, output, errors = graft("pretrain", "--config", recipe, *places, *keys.split())
        assert (code, "as before" in output) == (0, False), errors
    saved = yaml.safe_load((tmp_path / "d" / "config.yaml").read_text())["model"]
    assert (saved["layers"], saved["context"]) == (3, 16)


def test_a_run_that_began_with_a_key_of_no_effect_resumes_and_says_so(graft, tmp_path, corpus, old):
    keys = [corpus, f"model.base={old}"]
    run = run_pretrain(tmp_path / "run", *keys, "train.max_steps=1")
    saved = yaml.safe_load((run / "config.yaml").read_text())
    saved["model"] |= {"layers": 12, "context": 1024, "vocab_size": 50257}  # as 0.1.0 wrote it
    (run / "config.yaml").write_text(yaml.safe_dump(saved, sort_keys=False))
    (run / ".graft-checksums").unlink()
    recipe = shutil.copy(run / "config.yaml", tmp_path)
    for steps in (2, 3):
        output = graft("pretrain", "--config", recipe, f"train.max_steps={steps}")[1]
        assert "model.layers is 12" in output
        assert checkpoint_steps(run)[-1] == steps
    assert "model.layers is 5" in graft("pretrain", "--config", recipe, "model.layers=5")[2]
