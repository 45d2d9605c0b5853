"""Loading and saving a tensor at a time."""

import hashlib
import json
import os
import sys

import pytest
import torch
from safetensors.torch import load_file

from gpt.errors import GraftError
from gpt.model.loading.lazy import DeferredInit
from gpt.model.shape import GPT2_SWITCHES, Shape
from gpt.model.store import WEIGHTS_FILE, open_model, peek_at_model
from gpt.model.transformer import GPT
from gpt.storage.tensors import TensorStream, write_stream
from launch.planning import plan_recipe
from tests.adapters.test_hub import hub, repo_of  # noqa: F401
from tests.helpers import execute, random_model, save_model
from tests.published_shapes import write_config


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.slow
def test_loading_adds_little_more_to_the_hosts_memory_than_the_model_takes():
    command = [sys.executable, "-m", "benchmarks.loading", "--layers=20", "--width=1024", "--json"]
    shares = json.loads(execute(*command).stdout)
    assert shares["fingerprint"] < 0.2
    assert 0.9 < shares["bfloat16"] <= 1.3
    assert 0.25 < shares["nf4"] <= 0.6


def test_the_fingerprint_is_a_sample_of_the_whole_file(tmp_path):
    folder, expected = save_model(random_model(width=64), tmp_path / "model"), hashlib.sha256()
    for name, value in sorted(load_file(folder / WEIGHTS_FILE).items()):
        sample = value.bfloat16().float().numpy().ravel()[:: value.numel() // 1024 | 1]
        expected.update(name.encode() + sample.tobytes())
    assert open_model(folder).fingerprint == expected.hexdigest()[:16]


def test_weights_that_are_replaced_while_they_load_are_never_mixed(tmp_path):
    stored = open_model(save_model(random_model(), tmp_path / "model"))
    assert stored.fingerprint
    other = save_model(random_model(seed=1), tmp_path / "other") / WEIGHTS_FILE
    os.utime(other.replace(stored.folder / WEIGHTS_FILE), (1, 1))
    with pytest.raises(GraftError, match="replaced while it was being read"):
        stored.load()


@pytest.mark.parametrize("switches", [{}, {"tied_head": False}, GPT2_SWITCHES])
def test_weights_that_are_drawn_one_by_one_are_those_of_the_whole_model(switches):
    shape, deferred = Shape(layers=2, width=16, vocab_size=50, **switches), DeferredInit()
    torch.manual_seed(3)
    expected = dict(GPT(shape).initialise().named_parameters())
    torch.manual_seed(3)
    with deferred.recording():
        model = GPT(shape).initialise()
    assert all(parameter.is_meta for parameter in model.parameters())
    drawn = {name: lazy.read() for name, lazy in reversed(deferred.weights_of(model).items())}
    torch.testing.assert_close(drawn, expected, atol=0, rtol=0)


def test_safetensors_reads_what_is_streamed(tmp_path):
    tensors = {"é": torch.randn(3, 5).T, "b": torch.randn(7), "a": torch.randn(2, 1, 3)}
    shapes = {name: value.shape for name, value in tensors.items()}
    write_stream(tmp_path / "file", TensorStream(shapes, reversed(tensors.items())))
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, atol=0, rtol=0)


def test_neither_a_refused_model_nor_a_plan_downloads_weights(hub, tmp_path):  # noqa: F811
    hub.repos["me/large"] = repo_of(write_config(tmp_path / "large", "qwen2.5-7b"))
    hub.repos["me/other"] = repo_of(tmp_path / "large")
    hub.repos["me/other"].files["config.json"] = b'{"model_type": "mamba"}'
    for repo in hub.repos.values():
        repo.files[WEIGHTS_FILE] = b"many gigabytes"
    with pytest.raises(GraftError, match="cannot load a mamba model"):
        open_model("me/other")
    plan = plan_recipe("qlora-7b", ["model.base=me/large"], "3080ti", 1)
    assert plan.fits
    assert plan.parameters - plan.trainable_parameters == 7_615_616_512  # as published
    assert not [*tmp_path.rglob(WEIGHTS_FILE)]


def test_weights_come_from_the_commit_whose_config_was_checked(hub, tmp_path):  # noqa: F811
    first, second = (save_model(random_model(seed), tmp_path / str(seed)) for seed in (0, 1))
    hub.repos["me/base"] = repo_of(first)
    peek_at_model("me/base")
    hub.repos["me/base"] = repo_of(second)
    assert open_model("me/base").fingerprint == open_model(first).fingerprint
