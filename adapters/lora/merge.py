"""Merging an adapter into its base, or several adapters into one."""

import json
import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from adapters.lora import layers as lora
from adapters.lora.store import StoredAdapter, open_adapter
from adapters.lora.updates import layer_updates
from adapters.manifest import ROUTING_FILE, Manifest
from gpt.data.sources.parts import public_name
from gpt.errors import GraftError
from gpt.model.store import StoredModel, open_model, save_model
from gpt.model.transformer import GPT
from gpt.storage.outputs import creating


@torch.no_grad()
def merged_model(base: StoredModel, adapter: StoredAdapter | None) -> GPT:
    """In fp32, which small updates need in order not to be rounded away."""
    model = base.load()
    if adapter:
        adapter.check_base(base.identities)
        linears = lora.block_linears(model)
        for name, update in layer_updates(adapter, linears).items():
            linears[name].weight.copy_(update.merged(linears[name].weight))
    return model


def copy_tuning(source: Path, manifest: Manifest, target: Path) -> None:
    """What says how to prompt a tuned model, and when `auto` should."""
    manifest.write(target)
    if (source / ROUTING_FILE).exists():
        shutil.copyfile(source / ROUTING_FILE, target / ROUTING_FILE)


def copy_adapter(adapter: StoredAdapter, manifest: Manifest, target: Path) -> None:
    target.mkdir()
    for name in (lora.CONFIG_FILE, lora.WEIGHTS_FILE):
        shutil.copyfile(adapter.folder / name, target / name)
    copy_tuning(adapter.folder, manifest, target)


def bind_adapter(name: str, base: str, out: Path) -> None:
    """Write a copy that is held to `base`, on the user's word that the two belong together."""
    adapter, stored = open_adapter(name), open_model(base)
    with creating(out) as folder:
        layer_updates(adapter, lora.block_linears(stored.load()))
        manifest = replace(
            adapter.manifest, base_name=public_name(base), base_fingerprint=stored.fingerprint
        )
        copy_adapter(adapter, manifest, folder)


def merge_adapters(
    names: Sequence[str], weights: Sequence[float] | None, base: str | None, out: Path
) -> None:
    """Write the adapters' weighted sum: as an adapter or, with `base`, as a model."""
    if wrong := [weight for weight in weights or () if not math.isfinite(weight)]:
        raise GraftError(f"--weight must be a finite number, not {wrong[0]}")
    adapters = list(map(open_adapter, names))
    shares = weights or [1 / len(adapters)] * len(adapters)
    with creating(out) as folder, TemporaryDirectory() as scratch:
        if base is None:
            combine(adapters, shares, folder)
            return
        adapter, stored = adapters[0], open_model(base)
        if len(adapters) > 1 or weights:
            combine(adapters, shares, Path(scratch, "sum"))
            adapter = open_adapter(Path(scratch, "sum"))
        save_model(merged_model(stored, adapter), stored.tokenizer, folder)
        copy_tuning(adapter.folder, adapter.manifest, folder)


def combine(adapters: Sequence[StoredAdapter], weights: Sequence[float], folder: Path) -> None:
    """One adapter whose update is exactly the weighted sum of theirs; its rank is their sum.

    It keeps the first one's task.
    """
    if len(weights) != len(adapters):
        raise GraftError(f"give one weight for each of the {len(adapters)} adapters")
    first, tensors = adapters[0], [adapter.weights() for adapter in adapters]
    hub_bases = [a.hub_base for a in adapters if a.hub_base and not a.manifest.base_fingerprint]
    if len(set(map(str.lower, hub_bases))) > 1:
        raise GraftError(f"the adapters were trained on different bases: {', '.join(hub_bases)}")
    for adapter, own in zip(adapters, tensors, strict=True):
        if adapter.peft_config.get("use_dora"):
            raise GraftError(f"{adapter.name} is a DoRA adapter, and those do not add up")
        if adapter.manifest.base_fingerprint != first.manifest.base_fingerprint:
            raise GraftError(f"{adapter.name} and {first.name} were trained on different bases")
        if own.keys() != tensors[0].keys() or not all(".lora_" in name for name in own):
            raise GraftError(
                f"{adapter.name} and {first.name} do not change the same linear layers"
            )
    scales = [weight * adapter.scale for weight, adapter in zip(weights, adapters, strict=True)]
    combined = {}
    for name in tensors[0]:
        parts = [own[name].float() for own in tensors]
        if ".lora_B." in name:
            parts = [part * scale for part, scale in zip(parts, scales, strict=True)]
        combined[lora.PREFIX + name] = torch.cat(parts, dim=int(".lora_B." in name))
    if not all(value.isfinite().all() for value in combined.values()):
        raise GraftError("the weighted sum is not finite: check --weight, and the adapters")
    rank = sum(adapter.rank for adapter in adapters)
    config = first.peft_config | {"r": rank, "lora_alpha": rank, "use_rslora": False}
    config["target_modules"] = sorted({name.split(".")[-3] for name in combined})
    if hub_bases:
        config["base_model_name_or_path"] = hub_bases[0]
    folder.mkdir()
    save_file(combined, folder / lora.WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / lora.CONFIG_FILE).write_text(json.dumps(config, indent=2))
    sources = [[adapter.name, weight] for adapter, weight in zip(adapters, weights, strict=True)]
    manifest = replace(first.manifest, data={"merged_from": sources}, scores={})
    copy_tuning(first.folder, manifest, folder)
