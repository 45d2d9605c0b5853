"""What a published model's files say about talking to it, apart from its vocabulary."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gpt.errors import GraftError
from gpt.storage.files import read_record, write_versioned

FORMAT_VERSION = 1
CHAT_FILE = "graft-chat.json"
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


@dataclass(frozen=True)
class ChatSettings:
    template: str | None = None
    """In Jinja."""
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The template's variables, such as `bos_token`."""
    end_ids: list[int] = field(default_factory=list)
    sampling: dict[str, Any] = field(default_factory=dict)
    prepend_scheme: str | None = None
    """Where transformers puts SentencePiece's leading space, whatever `tokenizer.json` says."""

    def write(self, folder: Path) -> None:
        if self != ChatSettings():
            write_versioned(folder / CHAT_FILE, FORMAT_VERSION, asdict(self))


def read_settings(path: Path) -> dict[str, Any]:
    """One of transformers' JSON files, none of which has to be there."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise GraftError(f"{path} is not a JSON object: {error}") from None


def _template(folder: Path, stored: Any) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    if not isinstance(stored, list):
        return stored or None
    named = {one["name"]: one["template"].removesuffix("\n") for one in stored}
    if {"default", "tool_use"} <= named.keys():
        return f"{{% if tools %}}{named['tool_use']}{{% else %}}{named['default']}{{% endif %}}"
    return named.get("default")


def _prepend_scheme(tokenizer: dict[str, Any]) -> str | None:
    if not str(tokenizer.get("tokenizer_class")).startswith("Llama"):
        return None
    if tokenizer.get("add_prefix_space") is False:
        return "never"
    return "always" if tokenizer.get("legacy") else "first"


def read_chat_settings(folder: Path) -> ChatSettings:
    if (folder / CHAT_FILE).exists():
        return read_record(folder / CHAT_FILE, FORMAT_VERSION, ChatSettings)
    model, generation, tokenizer, tokens = (
        read_settings(folder / f"{name}.json")
        for name in ("config", "generation_config", "tokenizer_config", "special_tokens_map")
    )
    ends = (settings.get("eos_token_id") for settings in (generation, model))
    end_ids = (one for end in ends for one in (end if isinstance(end, list) else [end]))
    sampling = {key: generation[key] for key in SAMPLING_KEYS if generation.get(key) is not None}
    if (draws := generation.get("do_sample")) is not None:
        sampling["temperature"] = sampling.get("temperature", 1.0) if draws else 0.0
    return ChatSettings(
        _template(folder, tokenizer.get("chat_template")),
        {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in (tokens | tokenizer).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        },
        [one for one in dict.fromkeys(end_ids) if one is not None],
        sampling,
        _prepend_scheme(tokenizer),
    )
