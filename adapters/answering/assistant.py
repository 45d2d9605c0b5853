"""One base model in memory, with its engine and its adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from adapters.answering.routing import Profile, read_profile
from adapters.lora.multi_lora import LoadedAdapter, MultiLora
from adapters.lora.store import open_adapter
from adapters.manifest import Manifest, read_manifest
from adapters.tasks import Input, Task, load_task
from gpt.chat.model_template import own_template
from gpt.device.hardware import free_memory
from gpt.errors import GraftError
from gpt.generate.engine import CACHE_SHARE, Engine
from gpt.generate.sampling import MAX_NEW_TOKENS, Sampling
from gpt.generate.weights import choose_quantization, compact_weights, load_for_inference
from gpt.model.store import StoredModel, open_model
from gpt.model.transformer import GPT
from gpt.tokenizer import Tokenizer

BASE = "base"
_SAMPLING = TypeAdapter(Sampling)


@dataclass(frozen=True)
class ServedModel:
    """What a request can name: the base itself, or an adapter on it."""

    manifest: Manifest | None
    """None for a model that only continues text."""
    adapter: LoadedAdapter | None = None
    profile: Profile | None = None
    defaults: Sampling | None = None
    """A published model's own, which take the place of its task's."""

    @property
    def task(self) -> Task | None:
        return load_task(self.manifest.task) if self.manifest else None

    @property
    def inputs(self) -> Sequence[Input]:
        return self.task.inputs if self.task else [Input("text", "Text to continue")]

    @property
    def sampling(self) -> Sampling:
        return self.defaults or (self.task.sampling if self.task else Sampling())

    def sampling_with(self, **settings: Any) -> Sampling:
        """The task's defaults, changed by the settings that are not None."""
        if unknown := settings.keys() - (known := vars(self.sampling)).keys():
            raise GraftError(f"{min(unknown)} is not one of {', '.join(known)}")
        given = {name: value for name, value in settings.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        try:
            return _SAMPLING.validate_python(known | given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise GraftError(f"{problem['loc'][0]}: {problem['msg']}") from None

    def parse(self, text: str) -> dict[str, str]:
        return self.task.parse(text) if self.task else {"text": text}


def _served_base(stored: StoredModel) -> ServedModel:
    """A chat model follows instructions, and any other that was never tuned continues text."""
    if manifest := read_manifest(stored.folder):
        return ServedModel(manifest, None, read_profile(stored.folder))
    own = stored.tokenizer.chat.sampling
    try:
        defaults = ServedModel(None).sampling_with(**own)
    except GraftError as error:
        raise GraftError(f"{stored.folder / 'generation_config.json'}: {error}") from None
    defaults = replace(defaults, max_new_tokens=min(defaults.max_new_tokens, MAX_NEW_TOKENS))
    return ServedModel(Manifest() if own_template(stored.tokenizer) else None, defaults=defaults)


def start_engine(
    model: GPT, tokenizer: Tokenizer, int8: bool, may_round: bool = False
) -> tuple[Engine, MultiLora]:
    """This changes `model` into one that can only be read from."""
    compact_weights(model.requires_grad_(False), int8, may_round)
    multi_lora, on_gpu = MultiLora(model), model.device.type == "cuda"
    budget = CACHE_SHARE * free_memory(model.device)
    engine = Engine(model, tokenizer, adapters=multi_lora, graphed=on_gpu, cache_budget=budget)
    return engine, multi_lora


class Assistant:
    def __init__(
        self,
        model: str | Path,
        dtype: str = "auto",
        int8: bool = False,
        scoring: bool = False,
        quantize: str | None = None,
    ) -> None:
        self.quantize = choose_quantization(quantize, int8)
        stored, int8 = open_model(model), self.quantize == "int8"
        self.tokenizer = stored.tokenizer
        self.identities = stored.identities  # read now: a run may replace the files
        self.model = load_for_inference(stored, dtype, self.quantize, scoring)
        # To fp16, which is three bits finer than what `auto` takes on a GPU.
        may_round = dtype == "auto" and not scoring
        self.engine, self.multi_lora = start_engine(self.model, self.tokenizer, int8, may_round)
        self.engine.decode.use_library()
        self.base = _served_base(stored)

    def load_adapter(self, adapter: str | Path | None) -> ServedModel:
        """An adapter, checked against this base; None stands for the model itself."""
        if adapter is None:
            return self.base
        stored = open_adapter(adapter)
        stored.check_base(self.identities)
        load_task(stored.manifest.task)  # a missing plugin should fail now, not at a request
        return ServedModel(
            stored.manifest, self.multi_lora.load(stored), read_profile(stored.folder)
        )
