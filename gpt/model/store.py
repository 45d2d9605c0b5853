"""Model folders: shape, weights, tokenizer and, once fine-tuned, how to talk to the model."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from gpt.chat_settings import read_chat_settings
from gpt.errors import GraftError
from gpt.model.huggingface import import_shape, import_weights
from gpt.model.loading.compressed import CompressedLinear, replace_linears, weight_shapes
from gpt.model.loading.lazy import LazyWeights, materialise
from gpt.model.shape import Shape
from gpt.model.transformer import GPT, empty_model
from gpt.storage.files import read_versioned, write_versioned
from gpt.storage.hub import MODEL_FILES, hub_id, local_folder, snapshot_of
from gpt.storage.run_folder import result_of
from gpt.storage.tensors import LazyTensor, lazy_tensors, open_tensors
from gpt.tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = 1
DESCRIPTION_FILE = "graft-model.json"
WEIGHTS_FILE = "model.safetensors"
ORIGIN_FILE = "graft-origin.json"
HOST = torch.device("cpu")


def describe_model(folder: Path, shape: Shape, tokenizer: Tokenizer) -> None:
    """Write all of a model folder but its weights."""
    tokenizer.save(folder)
    tokenizer.chat.write(folder)
    switches = shape.model_dump(include=set(Shape.model_fields))
    write_versioned(folder / DESCRIPTION_FILE, FORMAT_VERSION, {"shape": switches})


def save_model(model: GPT, tokenizer: Tokenizer, folder: Path) -> None:
    folder.mkdir()
    describe_model(folder, model.shape, tokenizer)
    weights = {name: value.detach() for name, value in model.named_parameters()}
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def read_tensors(path: Path) -> dict[str, Tensor]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


@dataclass(frozen=True)
class StoredModel:
    """A model on disk, ours or Hugging Face's. Nothing large is read until it is asked for."""

    folder: Path
    shape: Shape
    foreign_config: dict[str, Any] | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder)
        tokenizer.chat = read_chat_settings(self.folder)
        return tokenizer

    @cached_property
    def lazy_weights(self) -> LazyWeights:
        """Under our names, and in the dtype that they are stored in."""
        files = sorted(self.folder.glob("model*.safetensors"))
        if not files:
            raise GraftError(f"{self.folder} has no safetensors weights; pickles are never loaded")
        weights = {name: lazy for file in files for name, lazy in lazy_tensors(file).items()}
        if self.foreign_config:
            weights = _imported(self.foreign_config, weights)
        if self.shape.tied_head:
            weights.pop("lm_head.weight", None)
        return weights

    @cached_property
    def fingerprint(self) -> str:
        """Names these weights, from a sample of each tensor, at any precision from bf16 up."""
        summary = hashlib.sha256()
        for name, (shape, read) in sorted(self.lazy_weights.items()):
            sample = read().flatten()[:: shape.numel() // 1024 | 1].bfloat16().float()
            summary.update(name.encode() + sample.numpy().tobytes())
        return summary.hexdigest()[:16]

    @cached_property
    def identities(self) -> frozenset[str]:
        """What an adapter may know this model by: its fingerprint, its hub id in lower case, and
        those of the model that it is an export of."""
        known = {self.fingerprint, (hub_id(str(self.folder)) or self.fingerprint).lower()}
        if (self.folder / ORIGIN_FILE).exists():
            origin = read_versioned(self.folder / ORIGIN_FILE, FORMAT_VERSION)
            if origin.get("fingerprint") == self.fingerprint:  # or it has been trained since
                known.update(origin["identities"])
        return frozenset(known)

    def record_origin(self, source: "StoredModel") -> None:
        """An export loses the vocabulary's padding, and may be rounded, but is the same model."""
        origin = {"fingerprint": self.fingerprint, "identities": sorted(source.identities)}
        write_versioned(self.folder / ORIGIN_FILE, FORMAT_VERSION, origin)

    def weights_for(self, model: GPT) -> LazyWeights:
        """`lazy_weights`, provided that they are the ones that `model` has room for."""
        found = {name: lazy.shape for name, lazy in self.lazy_weights.items()}
        if wrong := sorted(weight_shapes(model).items() ^ found.items()):
            raise GraftError(f"{self.folder}: the weights do not fit the shape, at {wrong[0][0]}")
        return self.lazy_weights

    def load(
        self,
        dtype: torch.dtype = torch.float32,
        device: torch.device = HOST,
        linear: type[CompressedLinear] | None = None,
    ) -> GPT:
        """The model in evaluation mode. `linear` is what holds the matrices of its blocks."""
        model = empty_model(self.shape)
        if linear:
            replace_linears(model, linear)
        materialise(model, self.weights_for(model), dtype, device)
        return model.eval()


def _imported(config: dict[str, Any], weights: LazyWeights) -> LazyWeights:
    def read(theirs: str, ours: str) -> Tensor:
        return import_weights(config, {theirs: weights[theirs].read()})[ours]

    return {
        ours: LazyTensor(empty.shape, partial(read, theirs, ours))
        for theirs, (shape, _) in weights.items()
        for ours, empty in import_weights(
            config, {theirs: torch.empty(shape, device="meta")}
        ).items()
    }


def peek_at_model(name: str | Path) -> StoredModel:
    """As `open_model`, for its shape and tokenizer: no weights are downloaded."""
    small_files = [file for file in MODEL_FILES if "safetensors" not in file]
    folder = result_of(local_folder(str(name), small_files))
    try:
        if (folder / DESCRIPTION_FILE).exists():
            description = read_versioned(folder / DESCRIPTION_FILE, FORMAT_VERSION)
            return StoredModel(folder, Shape(**description["shape"]))
        if (folder / "config.json").exists():
            config = json.loads((folder / "config.json").read_bytes())
            return StoredModel(folder, import_shape(config), config)
    except (ValueError, KeyError) as error:
        raise GraftError(f"{name} does not describe its model fully: {error!r}") from None
    if (folder / "adapter_config.json").exists():
        raise GraftError(f"{name} is an adapter: name its base model, and give it as the adapter")
    raise GraftError(f"{name} holds no model")


def open_model(name: str | Path) -> StoredModel:
    """Find the model in a run folder, a model folder or a Hugging Face repository."""
    stored = peek_at_model(name)  # which refuses what cannot be loaded, before the long download
    if snapshot := snapshot_of(stored.folder):
        local_folder(str(name), MODEL_FILES, snapshot.commit)
    return stored
