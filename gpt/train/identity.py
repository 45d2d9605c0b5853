"""Keeping a run folder to one run."""

import uuid
from pathlib import Path
from typing import Any

from gpt.errors import GraftError
from gpt.files import holds_files, read_versioned, write_versioned
from gpt.run_folder import IDENTITY_FILE, RESULT, checkpoint_steps

FORMAT_VERSION = 1


def _differences(saved: Any, now: Any, key: str = "") -> list[str]:
    if isinstance(saved, dict) and isinstance(now, dict):
        # A key that only `now` has came with a later release, whose default keeps the old meaning.
        inner = (_differences(saved[k], now.get(k), f"{key}.{k}".lstrip(".")) for k in saved)
        return [difference for found in inner for difference in found]
    return [] if saved == now else [f"{key} was {saved} and is now {now}"]


def claim_run(folder: Path, identity: dict[str, Any]) -> str:
    """The id of the run in `folder`, which is new unless one with this `identity` can go on."""
    path = folder / IDENTITY_FILE
    if not path.exists() and holds_files(folder):
        raise GraftError(f"{folder} is not empty and is not a run: choose another run.dir")
    elsewhere = f"choose another run.dir (model.base={folder} starts from this one's weights)"
    if checkpoint_steps(folder):
        saved = read_versioned(path, FORMAT_VERSION)
        if differences := _differences(saved["identity"], identity):
            raise GraftError(
                f"{folder} holds another run: {'; '.join(differences[:3])}. "
                f"Restore that, or {elsewhere}"
            )
        return str(saved["id"])
    if (folder / RESULT).exists():
        raise GraftError(f"{folder} holds a finished run without its checkpoints: {elsewhere}")
    # Nothing was saved, so nothing is lost by starting again, with whatever settings.
    saved = read_versioned(path, FORMAT_VERSION) if path.exists() else {}
    run_id = saved["id"] if saved.get("identity") == identity else uuid.uuid4().hex[:12]
    write_versioned(path, FORMAT_VERSION, {"id": run_id, "identity": identity})
    return str(run_id)
