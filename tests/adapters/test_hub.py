"""Models, adapters and Spaces by their ids, on a stand-in hub on loopback."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from gpt.errors import GraftError
from gpt.model.store import open_model
from serve import space
from tests.helpers import random_model, save_model
from tests.serving import peft_adapter
from tests.stand_in_hub import running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as server:
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        monkeypatch.chdir(tmp_path)
        yield server


@pytest.fixture
def base(tmp_path):
    return save_model(random_model(), tmp_path / "base")


@pytest.fixture
def other(tmp_path):
    return save_model(random_model(seed=1), tmp_path / "other")


def repo_of(folder, **more):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return SimpleNamespace(private=True, files=files, **more)


def adapter_for(name, base, folder):
    peft_adapter(base, folder, 0)
    config = json.loads((path := folder / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": name}))
    return folder


def test_a_graft_model_does_not_change_with_the_hub(hub, base, other):
    hub.repos["me/base"] = repo_of(base)
    assert open_model("me/base").fingerprint == open_model(base).fingerprint
    hub.repos["me/base"] = repo_of(other)
    assert open_model("me/base").fingerprint == open_model(base).fingerprint


def test_a_gated_or_private_model_says_to_log_in(hub, base):
    hub.repos["me/gated"] = repo_of(base, gated=True)
    for _ in range(2):  # the first leaves an empty copy in the cache
        with pytest.raises(GraftError, match=r"is gated: ask for access .* `hf auth login`"):
            open_model("me/gated")
    with pytest.raises(GraftError, match=r"if it is private, .*`hf auth login`"):
        open_model("me/hidden")


def test_a_peft_adapter_is_held_to_its_hub_base_until_it_is_bound(
    graft, hub, tmp_path, base, other
):
    hub.repos |= {"me/base": repo_of(base), "me/other": repo_of(other)}
    adapter = adapter_for("me/base", base, tmp_path / "adapter")

    def errors(model, adapter=adapter):
        code, _, errors = graft("generate", model, "a", "--adapter", adapter, "--max-new-tokens=1")
        return errors if code else ""

    assert errors("me/base") == errors(base) == ""  # the cache shows the folder to be a copy
    for model in ("me/other", other):
        assert "another base model (me/base)" in errors(model)
    for command in (
        ["export", other, "--adapter", adapter, "--format=hf", "--separate"],
        ["export", other, "--adapter", adapter, "--format=space"],
        ["adapters", "merge", adapter, "--base", other],
    ):
        assert "graft adapters bind" in graft(*command, "--out=no")[2]
    second = adapter_for("me/other", other, tmp_path / "second")
    assert "different bases" in graft("adapters", "merge", adapter, second, "--out=no")[2]
    assert "another base" in errors(base, adapter_for("gpt2", base, tmp_path / "short"))
    assert errors(other, adapter_for("/models/mine", base, tmp_path / "local")) == ""
    assert graft("adapters", "bind", adapter, "--base", other, "--out=bound")[0] == 0
    assert errors(other, "bound") == ""
    assert "another base" in errors(base, "bound")


def test_a_space_loads_a_hub_base_by_its_id_and_commit(graft, hub, tmp_path, monkeypatch, base):
    hub.repos["me/base"] = repo_of(base)
    adapter = adapter_for("me/base", base, tmp_path / "adapter")
    assert graft("export", "me/base", "--adapter", adapter, "--format=space", "--out=s")[0] == 0
    assert graft("push", "s", "me/space")[0] == 0
    weights = [name for name in hub.repos["me/space"].files if name.endswith(".safetensors")]
    assert weights == ["weights/adapters/adapter/adapter_model.safetensors"]
    commit, served = open_model("me/base").folder.name, []
    shutil.rmtree(tmp_path / "cache")
    hub.repos["me/base"].files["model.safetensors"] = b"A later commit."
    monkeypatch.setattr(space, "serve", served.append)
    space.run_space(tmp_path / "s")
    assert served[0].model.endswith(commit)
    answering = ["a", "--adapter", served[0].adapters / "adapter", "--max-new-tokens=1"]
    assert graft("generate", served[0].model, *answering)[0] == 0


def test_a_push_that_the_hub_refuses_says_what_to_do(graft, hub, base):
    graft("export", base, "--format=space", "--out=s")
    for *hub.refusal, advice in (
        (402, "Payment required", "paid plans"),
        (403, "Repository storage limit reached (Max: 1 GB)", "export with its id"),
        (401, "Unauthorized", "hf auth login"),
    ):
        errors = graft("push", "s", "me/space")[2]
        assert (advice in errors, "hf auth login" in errors) == (True, "login" in advice), errors


def test_a_push_replaces_no_model_that_graft_did_not_push(graft, hub, base):
    hub.repos["me/theirs"] = SimpleNamespace(private=True, files={"model.safetensors": b"mine"})
    assert "Graft did not push" in graft("push", base, "me/theirs")[2]
    assert hub.repos["me/theirs"].files == {"model.safetensors": b"mine"}
    assert graft("push", base, "me/ours")[0] == graft("push", base, "me/ours")[0] == 0
