"""What an adapter or a fully tuned model was trained to do. It is data, never code."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gpt.chat.model_template import ModelTemplate, own_template
from gpt.chat.tags import TagTemplate
from gpt.storage.files import read_record, write_versioned
from gpt.tokenizer import Tokenizer

FORMAT_VERSION = 2
MANIFEST_FILE, ROUTING_FILE = "graft-tuning.json", "graft-routing.json"


def _from_format_1(template: Any) -> Any:
    return {"prefix_space": True} | template if isinstance(template, dict) else template


Template = Annotated[
    ModelTemplate | TagTemplate, Field(union_mode="left_to_right"), BeforeValidator(_from_format_1)
]


@dataclass(frozen=True)
class Manifest:
    """The defaults stand for a peft adapter that was trained elsewhere."""

    task: str = "instruction"
    template: Template | None = None
    """None for whichever its base has."""
    base_name: str = ""
    base_fingerprint: str | None = None
    data: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    """If there are any, every answer is one of them."""

    def write(self, folder: Path) -> None:
        write_versioned(folder / MANIFEST_FILE, FORMAT_VERSION, asdict(self))


def template_of(manifest: Manifest | None, tokenizer: Tokenizer) -> Template:
    """The one that it was tuned with, or else the model's own, or else Graft's."""
    return (manifest and manifest.template) or own_template(tokenizer) or TagTemplate()


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST_FILE
    return read_record(path, FORMAT_VERSION, Manifest) if path.exists() else None
