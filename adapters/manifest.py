"""What an adapter or a fully tuned model was trained to do. It is data, never code."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gpt.chat.template import ChatTemplate
from gpt.storage.files import read_record, write_versioned

FORMAT_VERSION = 1
MANIFEST_FILE, ROUTING_FILE = "graft-tuning.json", "graft-routing.json"


@dataclass(frozen=True)
class Manifest:
    """The defaults stand for a peft adapter that was trained elsewhere."""

    task: str = "instruction"
    template: ChatTemplate = field(default_factory=ChatTemplate)
    base_name: str = ""
    base_fingerprint: str | None = None
    data: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        write_versioned(folder / MANIFEST_FILE, FORMAT_VERSION, asdict(self))


def template_of(manifest: Manifest | None) -> ChatTemplate:
    """A model that was never tuned gets the default."""
    return (manifest or Manifest()).template


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST_FILE
    return read_record(path, FORMAT_VERSION, Manifest) if path.exists() else None
