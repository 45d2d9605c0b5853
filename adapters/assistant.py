"""One base model in memory, with its adapters, ready to be asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from adapters.fitting import Fitter
from adapters.manifest import Manifest, read_manifest
from adapters.store import open_adapter
from adapters.switchboard import LoadedAdapter, Switchboard
from adapters.tasks import Example, Input, Task, load_task
from adapters.template import Message
from gpt.errors import GraftError
from gpt.generate.engine import Engine, Request, continuation_prompt
from gpt.generate.sampling import Sampling
from gpt.hardware import default_device, pick_dtype
from gpt.model.store import open_model

BASE = "base"
MAX_PROMPT_CHARS = 1_000_000


@dataclass(frozen=True)
class Voice:
    """One way of answering: the model itself, or an adapter on it."""

    manifest: Manifest | None
    """None for a model that only continues text."""
    adapter: LoadedAdapter | None = None

    @property
    def task(self) -> Task | None:
        return load_task(self.manifest.task) if self.manifest else None

    @property
    def inputs(self) -> Sequence[Input]:
        return self.task.inputs if self.task else [Input("text", "Text to continue")]

    @property
    def sampling(self) -> Sampling:
        return self.task.sampling if self.task else Sampling()

    def sampling_with(self, **settings: Any) -> Sampling:
        """The task's defaults, changed by the settings that are not None."""
        return replace(self.sampling, **{k: v for k, v in settings.items() if v is not None})

    def parse(self, text: str) -> dict[str, str]:
        return self.task.parse(text) if self.task else {"text": text}


class Assistant:
    def __init__(self, model: str | Path, dtype: str = "auto") -> None:
        device = default_device()
        self.stored = open_model(model)
        self.tokenizer = self.stored.tokenizer
        self.model = self.stored.load(pick_dtype(dtype, device)).to(device)
        self.switchboard = Switchboard(self.model)
        self.engine = Engine(self.model, self.tokenizer, select_adapters=self.switchboard.select)
        self.voices = {BASE: Voice(read_manifest(self.stored.folder))}

    def load_voice(self, adapter: str | Path | None) -> Voice:
        """An adapter, checked against this base; None stands for the model itself."""
        if adapter is None:
            return self.voices[BASE]
        stored = open_adapter(adapter)
        stored.check_base(self.stored)
        load_task(stored.manifest.task)  # a missing plugin should fail now, not at a request
        return Voice(stored.manifest, self.switchboard.load(stored))

    def request(
        self,
        voice: Voice,
        inputs: Mapping[str, str],
        sampling: Sampling,
        history: Sequence[Message] = (),
    ) -> Request:
        """A chat forgets its oldest turns to fit. The message itself is never cut."""
        if (characters := sum(map(len, inputs.values()))) > MAX_PROMPT_CHARS:
            raise GraftError(
                f"the prompt has {characters:,} characters; the limit is {MAX_PROMPT_CHARS:,}"
            )
        if voice.task is None or voice.manifest is None:
            return Request(
                continuation_prompt(self.tokenizer, inputs["text"]), sampling, slide=True
            )
        asked = voice.task.ask(**inputs)
        if not asked:
            raise GraftError(f"the {voice.inputs[-1].label.lower()} is empty")
        context, template = self.engine.context, voice.manifest.template
        if history and voice.task.conversational:
            room = context - min(sampling.max_new_tokens, context // 2)
            fitter = Fitter(template, self.tokenizer, context)
            asked = fitter.prompt(Example([*history, *asked], []), room) or asked
        return Request(template.encode(asked, self.tokenizer)[0], sampling, voice.adapter)
