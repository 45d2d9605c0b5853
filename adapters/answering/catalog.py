"""The adapters that can answer at one moment, and the choice between them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from adapters.answering.assistant import BASE, Assistant, ServedModel
from adapters.answering.routing import Route, Router
from adapters.lora.store import adapter_folders
from adapters.retrieval.index import Index
from adapters.retrieval.store import open_index
from gpt.errors import GraftError

AUTO = "auto"


class UnknownModelError(GraftError):
    pass


@dataclass(frozen=True)
class Catalog:
    """What is served at one moment. A request keeps what it began with, whatever changes."""

    models: Mapping[str, ServedModel]
    curves: Mapping[str, list[dict[str, Any]]] = field(default_factory=dict)
    index: Index | None = None
    version: int = 0

    @property
    def names(self) -> list[str]:
        return [AUTO, *sorted(self.models.keys() - {BASE}), BASE]

    def as_raw(self) -> "Catalog":
        """In which every model continues a text as it is, with no task and no template."""
        return Catalog({name: replace(one, manifest=None) for name, one in self.models.items()})

    def _first(self, task: str) -> str | None:
        manifests = ((name, self.models[name].manifest) for name in self.names[1:])
        return next((name for name, found in manifests if found and found.task == task), None)

    @cached_property
    def _routers(self) -> list[Router]:
        """Without and with the adapters that need documents."""
        return [
            Router(
                {
                    name: (served.manifest.task, served.profile)
                    for name, served in self.models.items()
                    if served.manifest and served.profile and served.task
                    if can_search or not served.task.uses_search
                },
                fallback=self._first("instruction") or BASE,
            )
            for can_search in (False, True)
        ]

    def check(self, name: str) -> None:
        if name not in self.names:
            raise UnknownModelError(
                f"there is no model {name!r:.80}; there are {', '.join(self.names)}"
            )

    def pick(self, name: str, text: str, can_search: bool, has_tools: bool = False) -> Route:
        self.check(name)
        if name != AUTO:
            return Route(name, 1.0)
        if has_tools and (caller := self._first("tools")):
            return Route(caller, 1.0)
        return self._routers[can_search].route(text)


def open_catalog(
    assistant: Assistant,
    adapters: str | Path | Mapping[str, str | Path] | None,
    index: str | Path | None,
) -> Catalog:
    """`adapters` is one, a folder of them, or has their names."""
    if isinstance(adapters, str | Path):
        found = adapter_folders(Path(adapters)) if Path(adapters).is_dir() else []
        adapters = {Path(path).resolve().name: path for path in found or [Path(adapters)]}
    if reserved := {BASE, AUTO}.intersection(adapters or ()):
        raise GraftError(f"{min(reserved)} is a reserved name: give that adapter another")
    models = {name: assistant.load_adapter(path) for name, path in (adapters or {}).items()}
    opened = open_index(Path(index)) if index else None
    return Catalog({BASE: assistant.base} | models, index=opened)
