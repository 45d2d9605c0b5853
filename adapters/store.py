"""Adapters on disk: a peft folder and, from Graft, a manifest."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from adapters.lora import CONFIG_FILE, PREFIX, WEIGHTS_FILE
from adapters.manifest import Manifest, read_manifest
from gpt.errors import GraftError
from gpt.hub import local_folder
from gpt.model.huggingface import our_names_for_gpt2
from gpt.model.store import read_tensors
from gpt.run_folder import IDENTITY_FILE, result_of

# peft options that change the arithmetic in ways that the weights alone do not show.
UNSUPPORTED = ("rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
BASE_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")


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
            names = our_names_for_gpt2(name) if name.startswith("transformer.h.") else [name]
            # Projections that were one matrix share its input side, and split its output side.
            parts = [value] * len(names) if ".lora_A." in name else value.chunk(len(names))
            weights.update(zip(names, parts, strict=True))
        return weights

    def check_base(self, fingerprint: str) -> None:
        if self.manifest.base_fingerprint not in (None, fingerprint):
            raise GraftError(
                f"the adapter {self.name} was trained on another base model "
                f"({self.manifest.base_name}, fingerprint {self.manifest.base_fingerprint})"
            )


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
    if str(config.get("init_lora_weights")).startswith(BASE_CHANGING_INITS):
        raise GraftError(f"the adapter {name} needs the changed base that peft made when it began")
    if used := [option for option in UNSUPPORTED if config.get(option)]:
        raise GraftError(f"the adapter {name} uses peft's {used[0]}, which Graft cannot run")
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
