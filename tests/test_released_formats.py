"""What users stored with a release opens, answers the same, and resumes."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from adapters.retrieval.store import open_index
from gpt.data.shards import open_shards
from gpt.model.store import read_tensors
from tests.helpers import ROOT, curve

RELEASED = ROOT / "tests" / "released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def test_shards_hold_their_text():
    corpus = open_shards(Path("shards"))
    (split,) = corpus.splits
    tokens = [token for part in (split.train, split.val) for token in part.read(0, len(part))]
    text = corpus.tokenizer.decode([int(t) for t in tokens if t != corpus.tokenizer.end_id])
    assert text == Path("text.txt").read_text()


def test_a_model_and_an_adapter_answer_the_same(graft):
    options = ["--temperature=0", "--max-new-tokens=16", "--dtype=float32"]
    assert graft("generate", "model", "Box 1", *options)[1] == EXPECTED["model"]
    asked = ["model", "Box 77 is blue. Which colour?", "--adapter=adapter"]
    assert graft("generate", *asked, *options)[1] == EXPECTED["adapter"]


def test_an_index_finds_the_same():
    found = open_index(Path("index")).search("What does the moon pull?", 1)
    assert [[passage.text, passage.source] for passage in found] == EXPECTED["search"]


@pytest.mark.parametrize("recipe", ["{command}.yaml", "{run}/config.yaml"])
@pytest.mark.parametrize(
    ("command", "run", "result"),
    [("pretrain", "pretraining", "model"), ("sft", "tuning", "adapter")],
)
def test_a_half_finished_run_ends_as_it_would_have(graft, recipe, command, run, result):
    code, output, _ = graft(command, "--config", recipe.format(command=command, run=run))
    assert (code, "resuming from step 20" in output) == (0, True)
    assert curve(Path(run)) == pytest.approx(EXPECTED[command], abs=1e-3)
    (weights,) = Path(result).glob("*.safetensors")
    ours = read_tensors(Path(run, "result", weights.name))
    torch.testing.assert_close(ours, read_tensors(weights), atol=2e-3, rtol=0)
