"""`graft push`: what may leave the machine, and its upload."""

import fnmatch
import json
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from adapters.lora import layers as lora
from adapters.publish.card import model_card
from gpt.data.sources.parts import public_name
from gpt.errors import GraftError
from gpt.model.store import open_model
from gpt.storage.hub import GRAFT_FILES, LOG_IN, MODEL_FILES
from gpt.storage.run_folder import result_of

PUBLIC_FILES = [
    *MODEL_FILES,
    GRAFT_FILES,
    "model.safetensors.index.json",
    lora.CONFIG_FILE,
    lora.WEIGHTS_FILE,
]
"""Nothing else is published: no optimizer state, run config or held-out examples."""
SEPARATE_ADAPTER = "adapter"
PATH_KEYS = {lora.CONFIG_FILE: "base_model_name_or_path", "config.json": "_name_or_path"}
SPACE_FILE = "graft-space.json"
SPACE_PACKAGES = ("gpt", "adapters", "serve")
SPACE_FILES = [
    SPACE_FILE,
    "app.py",
    "requirements.txt",
    *(f"{folder}/*" for folder in (*SPACE_PACKAGES, "graft_gpt-*", "weights", "index")),
]


def copy_public(source: Path, target: Path) -> None:
    """The model or adapter in `source`, with no local path left in its files."""
    target.mkdir(parents=True)
    for path in {path for pattern in PUBLIC_FILES for path in result_of(source).glob(pattern)}:
        shutil.copyfile(path, target / path.name)
    for name, key in PATH_KEYS.items():
        config = json.loads((target / name).read_bytes()) if (target / name).exists() else {}
        if config.get(key):
            config[key] = public_name(config[key])
            (target / name).write_text(json.dumps(config, indent=2))


def push(path: Path, repo_id: str, public: bool, data_licence: str | None) -> str:
    """Returns the repository's address."""
    if not path.is_dir():
        raise GraftError(f"{path} is not a folder")
    if (path / SPACE_FILE).exists():
        if data_licence:
            raise GraftError(f"a Space's card is written already: edit {path / 'README.md'}")
        return _upload(path, SPACE_FILES, repo_id, "space", public)
    if not (result_of(path) / lora.CONFIG_FILE).exists():
        open_model(path)
    with TemporaryDirectory() as scratch:
        copy_public(path, folder := Path(scratch, "public"))
        if not any(folder.glob("*.safetensors")):
            raise GraftError(f"{path} has no safetensors weights")
        if (path / SEPARATE_ADAPTER / lora.CONFIG_FILE).exists():
            copy_public(path / SEPARATE_ADAPTER, folder / SEPARATE_ADAPTER)
        (folder / "README.md").write_text(model_card(path, repo_id, data_licence), encoding="utf-8")
        return _upload(folder, [*PUBLIC_FILES, f"{SEPARATE_ADAPTER}/*"], repo_id, "model", public)


def _advice(error: Exception, kind: str) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if kind == "space" and status == 402:
        return " (the hub hosts Gradio Spaces on paid plans; `python app.py` runs it anywhere)"
    if kind == "space" and (status == 413 or "storage limit" in str(error)):
        return " (a Space holds about 1 GB: push the base by itself, and export with its id)"
    return f" ({LOG_IN})" if status in (401, 403) else ""


def _upload(folder: Path, ours: list[str], repo_id: str, kind: str, public: bool) -> str:
    """Files of an earlier push that match `ours` and are no longer there are taken down."""
    from huggingface_hub import HfApi

    hub, sdk = HfApi(), "gradio" if kind == "space" else None
    try:
        made = hub.create_repo(
            repo_id, repo_type=kind, private=not public, exist_ok=True, space_sdk=sdk
        )
        existing = (hub.space_info if kind == "space" else hub.model_info)(made.repo_id)
        if (is_private := existing.private) == public:
            raise GraftError(
                f"{made.repo_id} exists and is private: make it public on the hub first"
                if is_private
                else f"{made.repo_id} exists and is public: add --public to push there"
            )
        names = [file.rfilename for file in existing.siblings or ()]
        is_ours = "graft" in (existing.tags or ()) or fnmatch.filter(names, GRAFT_FILES)
        if not is_ours and any(n == "app.py" or n.endswith(".safetensors") for n in names):
            raise GraftError(
                f"{made.repo_id} holds a {kind} that Graft did not push: choose another name"
            )
        warnings.filterwarnings("ignore", ".* commit a data file")  # a Space's index is meant
        hub.upload_folder(
            repo_id=made.repo_id,
            repo_type=kind,
            folder_path=folder,
            allow_patterns=[*ours, "README.md"],
            ignore_patterns=["*/.*", "*__pycache__*"],
            delete_patterns=ours,
            commit_message="Upload with Graft",
        )
    except GraftError:
        raise
    except Exception as error:  # the hub client raises from several unrelated families
        raise GraftError(f"could not push to {repo_id}{_advice(error, kind)}: {error}") from error
    with suppress(OSError, ValueError):  # a copy in the cache would be loaded in place of this one
        hub.snapshot_download(made.repo_id, allow_patterns=[], local_files_only=True)
        hub.snapshot_download(made.repo_id, allow_patterns=PUBLIC_FILES)
    return str(made)
