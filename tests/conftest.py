import os
import signal

import pytest
from hypothesis import settings

from launch.cli import main
from launch.toy_data import python_documents, toy_records
from tests.helpers import GRAFT, execute, random_model, save_model, write_jsonl

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
SLOW_FIXTURES = {"demo", "browser"}


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames) or item.path.parent.name == "cuda":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def hearing_ctrl_c():
    """A shell starts its background jobs deaf to it, and some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GRAFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The key that names a small English text."""
    path = tmp_path_factory.mktemp("corpus") / "python.txt"
    path.write_text("\n".join(python_documents())[:60_000])
    return f"data.path={path}"


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_model(
        random_model(kv_heads=2, bias=True), tmp_path_factory.mktemp("base") / "model"
    )


@pytest.fixture(scope="session")
def sft_keys(tmp_path_factory, base):
    path = write_jsonl(tmp_path_factory.mktemp("examples") / "qa.jsonl", toy_records("qa", 100))
    return [f"data.path={path}", f"model.base={base}"]


@pytest.fixture
def graft(capsys):
    """Run a command in this process; returns its exit code, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The folder and the output of a whole `graft demo`, made with the hub out of reach."""
    folder = tmp_path_factory.mktemp("demo")
    empty_hub = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
    return folder, execute(
        GRAFT, "demo", "--no-serve", "--dir", folder, env=os.environ | empty_hub
    ).stdout
