"""How functions are shown to a model, and how it writes its calls."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

CALL_TAG = "<call>"


class Function(NamedTuple):
    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON schema."""

    def describe(self) -> str:
        """A signature takes half the tokens of the schema, and decoding enforces the rest."""
        required = self.parameters.get("required") or ()
        lines = [f"{self.name}: {self.description}".removesuffix(": ")]
        for name, schema in (self.parameters.get("properties") or {}).items():
            schema = schema if isinstance(schema, dict) else {}
            kind = "|".join(map(str, schema.get("enum", ()))) or schema.get("type", "any")
            optional = "" if name in required else ", optional"
            lines.append(f"- {name} ({kind}{optional}) {schema.get('description', '')}".rstrip())
        return "\n".join(lines)


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


def write_calls(text: str, calls: Sequence[Call]) -> str:
    """An assistant's message that says `text` and then makes `calls`."""
    written = (CALL_TAG + json.dumps(call._asdict(), ensure_ascii=False) for call in calls)
    return text + "\n".join(written).encode(errors="replace").decode()  # half an emoji, say


def read_calls(message: str) -> tuple[str, list[Call]]:
    """The reverse of `write_calls`. A call that is not finished is left out."""
    text, tag, rest = message.partition(CALL_TAG)
    calls = []
    while tag:
        try:
            value, end = json.JSONDecoder().raw_decode(rest)
            calls.append(Call(**value))
        except (ValueError, TypeError):
            break
        _, tag, rest = rest[end:].partition(CALL_TAG)
    return text, calls
