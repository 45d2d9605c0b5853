"""Model folders: shape, weights, tokenizer and, once fine-tuned, how to talk to the model."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from gpt.chat_settings import read_chat_settings
from gpt.errors import GraftError
from gpt.model.huggingface import import_shape, import_weights
from gpt.model.shape import Shape
from gpt.model.transformer import GPT, empty_model
from gpt.storage.files import DamagedFileError, read_versioned, write_versioned
from gpt.storage.hub import MODEL_FILES, hub_id, local_folder
from gpt.storage.run_folder import result_of
from gpt.tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = 1
DESCRIPTION_FILE = "graft-model.json"
WEIGHTS_FILE = "model.safetensors"
ORIGIN_FILE = "graft-origin.json"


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
    try:
        return load_file(path)
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from None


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

    def weights(self) -> dict[str, Tensor]:
        files = sorted(self.folder.glob("model*.safetensors"))
        if not files:
            raise GraftError(f"{self.folder} has no safetensors weights; pickles are never loaded")
        weights = {name: value for file in files for name, value in read_tensors(file).items()}
        if self.foreign_config:
            weights = import_weights(self.foreign_config, weights)
        if self.shape.tied_head:
            weights.pop("lm_head.weight", None)
        return weights

    @cached_property
    def fingerprint(self) -> str:
        """Names these weights, from a sample of each tensor, at any precision from bf16 up."""
        summary = hashlib.sha256()
        for name, value in sorted(self.weights().items()):
            sample = value.flatten()[:: value.numel() // 1024 | 1].bfloat16().float()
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

    def load(self, dtype: torch.dtype = torch.float32, shape: Shape | None = None) -> GPT:
        """The model in evaluation mode; `shape` may differ in what no weight depends on."""
        model = empty_model(shape or self.shape)
        # A copy, since the tensors are views of a file that a running job may replace.
        weights = {name: value.to(dtype, copy=True) for name, value in self.weights().items()}
        expected = {name: value.shape for name, value in model.named_parameters()}
        found = {name: value.shape for name, value in weights.items()}
        if wrong := sorted(expected.items() ^ found.items()):
            raise GraftError(f"{self.folder}: the weights do not fit the shape, at {wrong[0][0]}")
        model.load_state_dict(weights, strict=False, assign=True)
        model.tie_head()
        return model.eval()


def open_model(name: str | Path) -> StoredModel:
    """Find the model in a run folder, a model folder or a Hugging Face repository."""
    folder = result_of(local_folder(str(name), MODEL_FILES))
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
