"""Files from the Hugging Face hub."""

from contextlib import suppress
from pathlib import Path

from gpt.errors import GraftError

TOKENIZER_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
MODEL_FILES = [*TOKENIZER_FILES, "model*.safetensors"]
GRAFT_FILES = "graft-*.json"


def local_folder(name: str, files: list[str]) -> Path:
    """`name` itself if it is a folder, or else the downloaded `files` of that hub repository."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise GraftError(f"{name} is a file: name the folder that holds the model")
    from huggingface_hub import snapshot_download

    wanted = [*files, GRAFT_FILES]
    # The cache comes first, so that a run does not change, or stall, with the hub.
    with suppress(OSError, ValueError):
        cached = Path(snapshot_download(name, allow_patterns=wanted, local_files_only=True))
        if all(any(cached.glob(pattern)) for pattern in files):
            return cached
    try:
        return Path(snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # the hub client raises from several unrelated families
        raise GraftError(
            f"{name} is not a folder, and the Hugging Face hub did not serve it "
            f"({type(error).__name__})"
        ) from error
