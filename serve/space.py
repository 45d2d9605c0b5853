"""A folder that runs as a Hugging Face Space: the serving code, the weights and a card."""

import os
import re
import shutil
from dataclasses import replace
from importlib.metadata import Distribution, distribution, entry_points, version
from importlib.resources import files
from pathlib import Path

from adapters.lora.store import adapter_folders, open_adapter
from adapters.publish.card import description, front_matter
from adapters.publish.push import SPACE_FILE, SPACE_PACKAGES, copy_public
from adapters.retrieval.store import open_index
from adapters.tasks import load_task
from gpt.errors import GraftError
from gpt.model.store import open_model
from gpt.storage.files import read_versioned, write_versioned
from gpt.storage.hub import MODEL_FILES, local_folder, snapshot_of
from gpt.storage.outputs import creating
from gpt.storage.run_folder import METRICS_FILE
from serve.hot_swap import SAMPLES_FILE
from serve.server import Settings, serve

FORMAT_VERSION = 1
NOT_FOR_SERVING = {"datasets", "deepspeed", "gguf", "matplotlib", "peft", "rouge-score", "wandb"}
NOT_FOR_SERVING |= {"bitsandbytes", "inscriptis", "lxml", "mammoth", "openpyxl"}
APP = """from pathlib import Path

from serve.space import run_space

run_space(Path(__file__).parent)
"""


def _requirements(ours: Distribution, tasks: set[str], is_hybrid: bool) -> list[str]:
    needed = []
    for line in ours.requires or ():
        name = re.split(r"[^\w.-]", line)[0].removesuffix("-workspaces")
        if "extra ==" not in line and name not in NOT_FOR_SERVING:
            needed.append(line)
        elif is_hybrid and name == "sentence-transformers":
            needed.append(line.partition(";")[0])
    plugins = [point.dist for point in entry_points(group="graft.tasks") if point.name in tasks]
    if any(load_task(task).uses_tools for task in tasks):
        plugins += (point.dist for point in entry_points(group="graft.tools"))
    needed += (f"{d.name}=={d.version}" for d in plugins if d and d.name != ours.name)
    return list(dict.fromkeys(needed))


def _card(title: str, parts: dict[str, Path]) -> str:
    header: dict[str, object] = {
        "title": title,
        "sdk": "gradio",
        "sdk_version": version("gradio"),
        "python_version": "3.11",
        "app_file": "app.py",
    }
    described = (description(folder, name) for name, folder in parts.items())
    opening = "One model and its adapters, served by Graft. To run it yourself:\n\n"
    opening += "```\npip install -r requirements.txt\npython app.py\n```\n"
    return f"{front_matter(header)}{opening}\n{''.join(described)}"


def export_space(model: str, adapters: str | None, index: Path | None, out: Path) -> None:
    """`adapters` is one, or a folder of them."""
    base, ours = open_model(model), distribution("graft-gpt")
    embedding_model = index and open_index(index).embedding_model
    if embedding_model and Path(embedding_model).exists():
        raise GraftError("a Space cannot reach this index's embedding model: use one from the hub")
    is_folder = adapters and Path(adapters).is_dir()
    names = adapter_folders(Path(adapters)) if adapters and is_folder else []
    stored = {str(name): open_adapter(name) for name in names or filter(None, [adapters])}
    parts = {"base": Path(model)} if Path(model).is_dir() else {model: base.folder}
    snapshot = snapshot_of(base.folder)  # a Space may hold about 1 GB, so the hub keeps this one
    with creating(out) as folder:
        (folder / "weights" / "adapters").mkdir(parents=True)
        if not snapshot:
            copy_public(base.folder, folder / "weights" / "base")
        for name, adapter in stored.items():
            adapter.check_base(base.identities)
            copy_public(adapter.folder, target := folder / "weights" / "adapters" / adapter.name)
            # The check may have relied on this machine's cache, which the Space will not have.
            replace(adapter.manifest, base_fingerprint=base.fingerprint).write(target)
            if Path(name, METRICS_FILE).exists():
                shutil.copy(Path(name, METRICS_FILE), target)
            parts[adapter.name] = adapter.folder
        if adapters and Path(adapters, SAMPLES_FILE).exists():
            shutil.copy(Path(adapters, SAMPLES_FILE), folder / "weights" / "adapters")
        if index:
            shutil.copytree(index, folder / "index")
        for package in SPACE_PACKAGES:
            unwanted = shutil.ignore_patterns("__pycache__")
            shutil.copytree(str(files(package)), folder / package, ignore=unwanted)
        # Tasks and tools are found by entry point, for which these two files are enough.
        (info := folder / f"graft_gpt-{ours.version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {ours.name}\nVersion: {ours.version}\n")
        (info / "entry_points.txt").write_text(ours.read_text("entry_points.txt") or "")
        tasks = {adapter.manifest.task for adapter in stored.values()}
        (folder / "requirements.txt").write_text(
            "\n".join(_requirements(ours, tasks, bool(embedding_model))) + "\n"
        )
        (folder / "README.md").write_text(_card(out.resolve().name, parts), encoding="utf-8")
        (folder / "app.py").write_text(APP)
        content = {"has_index": bool(index), "hub_base": snapshot and snapshot._asdict()}
        write_versioned(folder / SPACE_FILE, FORMAT_VERSION, content)


def run_space(folder: Path) -> None:
    """On the hub it listens to all; anywhere else, on loopback."""
    content, base = read_versioned(folder / SPACE_FILE, FORMAT_VERSION), folder / "weights" / "base"
    if snapshot := content.get("hub_base"):
        base = local_folder(snapshot["repo_id"], MODEL_FILES, snapshot["commit"])
    adapters, on_hub = folder / "weights" / "adapters", "SPACE_ID" in os.environ
    serve(
        Settings(
            str(base),
            adapters if adapters.exists() else None,  # the hub keeps no empty folder
            folder / "index" if content["has_index"] else None,
            host="0.0.0.0" if on_hub else "127.0.0.1",
            port=int(os.environ.get("GRADIO_SERVER_PORT", 7860)),
            is_guarded_outside=on_hub,
        )
    )
