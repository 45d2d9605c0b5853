"""What is published: a Space that runs by itself, and pushes to a stand-in hub on loopback."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.helpers import GRAFT, ROOT, execute
from tests.serving import started
from tests.stand_in_hub import running_hub

pytestmark = pytest.mark.slow

# As if only the Space's own requirements were installed.
ISOLATED = f"""
import runpy, sys
sys.path = [""] + [entry for entry in sys.path if entry != {str(ROOT)!r}]
sys.modules.update(dict.fromkeys("deepspeed peft transformers wandb datasets launch".split()))
runpy.run_path("app.py")
"""


@pytest.fixture(scope="module")
def space(tmp_path_factory, demo):
    out = tmp_path_factory.mktemp("space") / "toy"
    execute(
        GRAFT,
        "export",
        demo[0] / "base",
        "--format=space",
        "--out",
        out,
        "--adapter",
        demo[0] / "adapters",
    )
    return out


def test_a_space_answers_in_a_browser_with_no_graft_and_no_deepspeed(space, browser):
    assert not {"deepspeed", "graft"} & {
        line[:9].split("-")[0] for line in (space / "requirements.txt").open()
    }
    with started([sys.executable, "-c", ISOLATED], cwd=space, GRADIO_SERVER_PORT="0") as server:
        page = browser.new_page()
        page.goto(server.url)
        page.get_by_label("Message", exact=True).fill("What is the opposite of hot?")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_test_id("bot").last).to_have_text("That is cold.")
        page.close()


def test_pushes_are_private_hold_nothing_local_and_load_by_their_ids(tmp_path, demo, space):
    with running_hub() as hub:
        hub.repos["me/space"] = SimpleNamespace(private=True, files={"index/old": b"withdrawn"})
        (space / "notes.txt").write_text("not for the hub")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "stand-in"}
        commands = [
            ["push", str(demo[0] / "base"), "me/base"],
            ["push", str(demo[0] / "adapters" / "qa"), "me/qa", "--public", "--data-licence=CC0"],
            ["push", str(space), "me/space"],
            [
                "generate",
                "me/base",
                "Ben lives in Oslo, has a cat and drinks milk. Which city?",
                "--adapter=me/qa",
            ],
            ["push", str(demo[0] / "base"), "me/qa"],
        ]
        code = f"from launch.cli import app\nfor w in {commands}: app(w, standalone_mode=False)"
        result = execute(sys.executable, "-c", code, env=environment, check=False)
    assert result.stdout.splitlines()[-1:] == ["Oslo"], result.stderr
    assert "exists and is public" in result.stderr
    assert "data file" not in result.stderr
    assert {name: repo.private for name, repo in hub.repos.items()} == {
        "me/base": True,
        "me/qa": False,
        "me/space": True,
    }
    files = {
        (name, path): data for name, repo in hub.repos.items() for path, data in repo.files.items()
    }
    assert not [key for key, data in files.items() if str(demo[0].parent).encode() in data]
    assert not [
        path for _, path in files if path.endswith(("optimizer.safetensors", "test.jsonl", ".pyc"))
    ]
    card = files["me/qa", "README.md"].decode()
    assert all(part in card for part in ("`qa.jsonl`; licence: CC0", "val_loss", "--adapter me/qa"))
    assert json.loads(files["me/qa", "graft-tuning.json"])["task"] == "qa"
    assert [("me/space", n) in files for n in ("app.py", "notes.txt", "index/old")] == [
        True,
        False,
        False,
    ]
