"""Keeping a run folder to one run."""

import re
import uuid
from pathlib import Path
from typing import Any

from gpt.config import PretrainConfig, RunConfig
from gpt.data.corpus import cached_tokens
from gpt.errors import GraftError
from gpt.storage.files import holds_files, read_versioned, write_versioned
from gpt.storage.run_folder import IDENTITY_FILE, RESULT, checkpoint_steps

FORMAT_VERSION = 1
LEARNING_KEYS: Any = {
    "run": {"seed"},
    "train": {"batch_tokens", "sampled_softmax"},
    "optimizer": True,
    "schedule": True,
}
RATE_KEY = re.compile(r"schedule\.|optimizer\.(\w*lr|clip|weight_decay) ")
DATA_KEY = re.compile(r"data\.fingerprint ")


def _differences(saved: Any, now: Any, key: str = "") -> list[str]:
    if isinstance(saved, dict) and isinstance(now, dict):
        # A key that only `now` has came with a later release, whose default keeps the old meaning.
        inner = (_differences(saved[k], now.get(k), f"{key}.{k}".lstrip(".")) for k in saved)
        return [difference for found in inner for difference in found]
    return [] if saved == now else [f"{key} was {saved} and is now {now}"]


def _restart_advice(folder: Path, identity: dict[str, Any]) -> str:
    weights = f"model.base={folder} starts from this one's weights"
    if identity.get("method") == "lora":  # an adapter is no base until it is merged into one
        weights = (
            f"this one still opens as an adapter, and after `graft adapters merge {folder} "
            "--base BASE --out DIR`, model.base=DIR starts from its weights"
        )
    return f"choose another run.dir ({weights})"


def _read_run(path: Path) -> dict[str, Any]:
    saved = read_versioned(path, FORMAT_VERSION)
    identity = saved.get("identity")
    if not ("id" in saved and isinstance(identity, dict) and "schedule" in identity):
        raise GraftError(f"{path} was not written by Graft: choose another run.dir")
    return saved


def saved_rate(folder: Path) -> float | None:
    """A run that has begun keeps its rate, whatever the default has become."""
    if not ((folder / IDENTITY_FILE).exists() and checkpoint_steps(folder)):
        return None
    return _read_run(folder / IDENTITY_FILE)["identity"]["optimizer"]["lr"]


def _resume_advice(config: RunConfig, fingerprint: str) -> str:
    """How to get back the data that the run began with."""
    if isinstance(config, PretrainConfig) and (tokens := cached_tokens(config.data, fingerprint)):
        return f"Go on with the tokens that it began with, by data.path={tokens}"
    return "Restore the files and data keys, finish it with the release that started it"


def claim_run(model_and_data: dict[str, Any], config: RunConfig) -> str:
    """The id of the run in `run.dir`, which is new unless the same run can go on there."""
    folder, path = config.run.dir, config.run.dir / IDENTITY_FILE
    identity = model_and_data | config.model_dump(mode="json", include=LEARNING_KEYS)
    if not path.exists() and holds_files(folder):
        raise GraftError(f"{folder} is not empty and is not a run: choose another run.dir")
    saved = _read_run(path) if path.exists() else {}
    differences = _differences(saved.get("identity"), identity)
    elsewhere = _restart_advice(folder, saved.get("identity", {}))
    if not checkpoint_steps(folder):
        if (folder / RESULT).exists():
            raise GraftError(f"{folder} holds a finished run without its checkpoints: {elsewhere}")
        if differences:  # nothing was saved, so nothing is lost by starting again
            saved["id"] = uuid.uuid4().hex[:12]
    elif changed := [difference for difference in differences if DATA_KEY.match(difference)]:
        others = "".join(f"; {one}" for one in differences[:3] if one not in changed)
        going_on = _resume_advice(config, saved["identity"]["data"]["fingerprint"])
        raise GraftError(
            f"{folder} holds another run, on other data ({changed[0]}{others}): the data has "
            f"changed, or this release of Graft reads it differently. {going_on}, or {elsewhere}"
        )
    elif differences:
        only_rates = all(RATE_KEY.match(difference) for difference in differences)
        if not (only_rates and config.run.change_rates):
            way_on = "set run.change_rates=true" if only_rates else elsewhere
            raise GraftError(
                f"{folder} holds another run: {'; '.join(differences[:3])}. "
                f"Restore that, or {way_on}"
            )
    if differences:
        write_versioned(path, FORMAT_VERSION, saved | {"identity": identity})
    return str(saved["id"])
