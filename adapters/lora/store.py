"""Adapters on disk: a peft folder and, from Graft, a manifest."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from adapters.lora.layers import CONFIG_FILE, PREFIX, WEIGHTS_FILE
from adapters.manifest import Manifest, read_manifest
from gpt.errors import GraftError
from gpt.model.huggingface import our_names
from gpt.model.store import open_model, read_tensors
from gpt.storage.hub import MODEL_FILES, cached_folder, hub_id, local_folder
from gpt.storage.run_folder import IDENTITY_FILE, result_of

# Any other of peft's settings must be off, so that one from a later peft is refused too.
COMPUTED_SETTINGS = {"peft_type", "r", "lora_alpha", "use_rslora", "use_dora"}
HARMLESS_SETTINGS = {
    # They describe the adapter.
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    # They choose its layers, which its weights show.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # They act in training or loading alone, or only with a setting that is refused.
    *("lora_dropout", "inference_mode", "eva_config", "runtime_config"),
    *("fan_in_fan_out", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "bias": ("none",),
    # The other initialisations change the base too.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


@dataclass(frozen=True)
class StoredAdapter:
    name: str
    folder: Path
    manifest: Manifest
    peft_config: dict[str, Any]

    @property
    def rank(self) -> int:
        return int(self.peft_config["r"])

    @property
    def scale(self) -> float:
        divisor = self.rank**0.5 if self.peft_config.get("use_rslora") else self.rank
        return float(self.peft_config["lora_alpha"] / divisor)

    def weights(self) -> dict[str, Tensor]:
        if not (self.folder / WEIGHTS_FILE).exists():
            raise GraftError(f"{self.folder} has no {WEIGHTS_FILE}; pickles are never loaded")
        weights: dict[str, Tensor] = {}
        for name, value in read_tensors(self.folder / WEIGHTS_FILE).items():
            name = name.removeprefix(PREFIX)
            if not (names := our_names(name, is_gpt2=name.startswith("transformer.h."))):
                continue
            # Projections that were one matrix share its input side, and split its output side.
            parts = [value] * len(names) if ".lora_A." in name else value.chunk(len(names))
            weights.update(zip(names, parts, strict=True))
        return weights

    @property
    def hub_base(self) -> str | None:
        """The base that peft's config names, if it is on the hub."""
        return hub_id(str(self.peft_config.get("base_model_name_or_path") or "."))

    def check_base(self, identities: frozenset[str]) -> None:
        """By the fingerprint that Graft recorded, or else by the hub id that peft did."""
        if fingerprint := self.manifest.base_fingerprint:
            trained_on = f"{self.manifest.base_name}, fingerprint {fingerprint}"
            fits = fingerprint in identities
        elif trained_on := self.hub_base or "":
            fits = trained_on.lower() in identities or _cached_fingerprint(trained_on) in identities
        else:
            fits = True
        if not fits:
            raise GraftError(
                f"the adapter {self.name} was trained on another base model ({trained_on}): "
                "use that one, or tie a copy to this one with `graft adapters bind`"
            )


def _cached_fingerprint(repo_id: str) -> str | None:
    """Tells a local copy of a hub model. A check is no reason to download one."""
    with suppress(GraftError):
        if cached := cached_folder(repo_id, MODEL_FILES):
            return open_model(cached).fingerprint
    return None


def _unsupported_settings(config: dict[str, Any]) -> list[str]:
    return [
        f"{key}={json.dumps(value):.40}"
        for key, value in config.items()
        if value and key not in COMPUTED_SETTINGS | HARMLESS_SETTINGS
        if value not in ALLOWED_VALUES.get(key, ())
    ]


def open_adapter(name: str | Path) -> StoredAdapter:
    """Find the adapter in a run folder, an adapter folder or a Hugging Face repository."""
    folder = result_of(local_folder(str(name), [CONFIG_FILE, WEIGHTS_FILE]))
    if not (folder / CONFIG_FILE).exists():
        raise GraftError(f"{name} holds no LoRA adapter")
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        is_lora = config["peft_type"] == "LORA" and config["r"] > 0 and config["lora_alpha"] > 0
    except (ValueError, KeyError, TypeError):
        is_lora = False
    if not is_lora:
        raise GraftError(f"{folder / CONFIG_FILE} does not describe a LoRA adapter")
    if unsupported := _unsupported_settings(config):
        raise GraftError(f"the adapter {name} uses peft's {unsupported[0]}, which Graft cannot run")
    short_name = Path(name).name or Path(name).resolve().name
    return StoredAdapter(short_name, folder, read_manifest(folder) or Manifest(), config)


def adapter_folders(parent: Path) -> list[Path]:
    """The sub-folders that hold an adapter, or a run that has saved one."""
    if not parent.is_dir():
        raise GraftError(f"{parent}: no such folder")
    patterns = (CONFIG_FILE, f"result/{CONFIG_FILE}", f"checkpoints/step-*/{CONFIG_FILE}")

    def has_adapter(folder: Path) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    if (parent / CONFIG_FILE).exists() or (
        (parent / IDENTITY_FILE).exists() and has_adapter(parent)
    ):
        return [parent]
    return sorted(f for f in parent.iterdir() if not f.name.startswith(".") and has_adapter(f))
