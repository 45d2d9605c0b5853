"""How functions are shown to a model, and how it writes its calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Function(NamedTuple):
    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON schema."""

    def as_tool(self) -> dict[str, Any]:
        """As OpenAI's API and transformers have it."""
        given = {key: value for key, value in self._asdict().items() if value != ""}
        return {"type": "function", "function": given}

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


def call_id(number: int) -> str:
    """Of nine characters, which Mistral's templates insist on."""
    return f"call{number:05}"


@dataclass(frozen=True)
class CallSyntax:
    """Calls are written: opening, name, middle, JSON, then between and the next name or closing."""

    opening: str
    middle: str
    between: str | None
    """None if an answer has one call at most."""
    closing: str

    @property
    def tag(self) -> str:
        """What shows that the calls begin."""
        return re.split(r"\s*\[?\{", self.opening)[0] or self.opening

    def heading(self, name: str) -> str:
        """A call up to its arguments."""
        return json.dumps(name, ensure_ascii=False)[1:-1] + self.middle

    def write(self, text: str, calls: Sequence[Call]) -> str:
        """An assistant's message that says `text` and then makes `calls`."""
        each = (self.heading(name) + json.dumps(given, ensure_ascii=False) for name, given in calls)
        written = self.opening + (self.between or "").join(each) + self.closing if calls else ""
        return text + written.encode(errors="replace").decode()  # half an emoji, say

    def read(self, message: str) -> tuple[str, list[Call]]:
        """The reverse of `write`, with any spacing. A call that is not finished is left out."""
        text, tag, _ = message.partition(self.tag)
        is_quoted = self.middle.startswith('"')
        name = r'"((?:[^"\\]|\\.){0,256})' if is_quoted else r"([\w.-]{1,256})"
        heading = re.compile(name + r"\s*".join(map(re.escape, [*self.middle.split(), ""])))
        calls, end = [], len(text)
        while tag and (found := heading.search(message, end)):
            try:
                arguments, end = json.JSONDecoder().raw_decode(message, found.end())
                call = Call(json.loads(f'"{found[1]}"'), arguments)
            except ValueError:
                break
            if self.closing.startswith("}") and not message[end:].lstrip().startswith("}"):
                break
            calls.append(call)
        return text, calls


PLAIN_CALLS = CallSyntax('<call>{"name": "', '", "arguments": ', '}\n<call>{"name": "', "}")
"""Graft's own, which every other is turned into."""
read_calls, write_calls = PLAIN_CALLS.read, PLAIN_CALLS.write
