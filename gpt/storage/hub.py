"""Files from the Hugging Face hub."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpt.errors import GraftError

TOKENIZER_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
CHAT_FILES = ["chat_template.jinja", "generation_config.json", "special_tokens_map.json"]
MODEL_FILES = [*TOKENIZER_FILES, *CHAT_FILES, "model*.safetensors"]
GRAFT_FILES = "graft-*.json"
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
# The models that Graft can load whose ids once had no owner, and are still written so.
SHORT_IDS = {"distilgpt2": "distilbert/distilgpt2"} | {
    name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
}


class Snapshot(NamedTuple):
    repo_id: str
    commit: str


def snapshot_of(folder: Path) -> Snapshot | None:
    """What a folder of the hub's cache is a copy of, which the cache's layout tells."""
    found = re.search(r"/models--([^/]+)/snapshots/(\w+)$", folder.absolute().as_posix())
    return Snapshot(found[1].replace("--", "/"), found[2]) if found else None


def hub_id(name: str) -> str | None:
    """The repository that a model's name stands for; None for a path."""
    if snapshot := snapshot_of(Path(name)):
        name = snapshot.repo_id
    elif Path(name).exists():
        return None
    return name if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) else SHORT_IDS.get(name)


def cached_folder(repo_id: str, files: list[str], commit: str | None = None) -> Path | None:
    """The copy in the cache, if it lacks none of the `files` that the repository has."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with suppress(OSError, ValueError, CachedRepoTreeNotFoundError):
        folder = snapshot_download(
            repo_id, revision=commit, allow_patterns=[*files, GRAFT_FILES], local_files_only=True
        )
        # The client checks for missing files only where it has the repository's list of them.
        has_all = all(any(Path(folder).glob(pattern)) for pattern in files)
        if has_all or get_cached_repo_tree(repo_id, revision=commit):
            return Path(folder)
    return None


def local_folder(name: str, files: list[str], commit: str | None = None) -> Path:
    """`name` itself if it is a folder, or else the downloaded `files` of that hub repository."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise GraftError(f"{name} is a file: name the folder that holds the model")
    # The cache comes first, so that a run does not change, or stall, with the hub.
    if cached := cached_folder(name, files, commit):
        return cached
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        return Path(snapshot_download(name, revision=commit, allow_patterns=[*files, GRAFT_FILES]))
    except GatedRepoError as error:
        raise GraftError(
            f"{name} is gated: ask for access at https://huggingface.co/{name}, and {LOG_IN}"
        ) from error
    except Exception as error:  # the hub client raises from several unrelated families
        hint = f"; if it is private, {LOG_IN}" * isinstance(error, RepositoryNotFoundError)
        raise GraftError(
            f"{name} is not a folder, and the Hugging Face hub did not serve it "
            f"({type(error).__name__}){hint}"
        ) from error
