"""Conversations as OpenAI and ShareGPT write them, in files and in requests."""

import json
from collections.abc import Sequence
from typing import Any

from adapters.tasks.base import as_texts
from adapters.template import Message, Role
from adapters.tools.calls import Call, Function, write_calls
from gpt.errors import GraftError

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}
PYTHON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "list": "array"}


def parsed(value: Any) -> Any:
    """Tables, and many exports, hold a structure as its JSON text."""
    return json.loads(value) if isinstance(value, str) else value


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) for turn in value)


def _calls(calls: Any) -> list[Call]:
    inner = (call.get("function", call) for call in (calls if isinstance(calls, list) else [calls]))
    return [Call(call["name"], parsed(call.get("arguments") or {})) for call in inner]


def read_messages(turns: Any) -> list[Message]:
    """OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""
    if not is_chat(turns := parsed(turns)):
        raise GraftError("the messages are not a list of objects")
    messages = []
    for turn in turns:
        role = str(turn.get("role") or turn.get("from")).strip().lower()
        if role not in ROLES:
            raise GraftError(f"a message is from {role!r}, not one of {', '.join(ROLES)}")
        calls = turn.get("tool_calls") or turn.get("function_call")
        content = turn.get("content") if "content" in turn or calls else turn["value"]
        if role == "function_call":
            content, calls = None, parsed(content)
        text = "\n".join(as_texts(content, "message"))
        messages.append(Message(ROLES[role], write_calls(text, _calls(calls)) if calls else text))
    return messages


def up_to_last_answer(messages: Sequence[Message]) -> list[Message]:
    """Empty if nothing was asked and answered."""
    kept = list(messages)
    while kept and not (kept[-1].role == "assistant" and kept[-1].content):
        kept.pop()
    return kept if any(role == "user" and content for role, content in kept) else []


def read_functions(tools: Any) -> list[Function]:
    return [_function(tool.get("function", tool)) for tool in parsed(tools or [])]


def _function(given: dict[str, Any]) -> Function:
    schema = _standard(given.get("parameters") or {})
    function = Function(given["name"], given.get("description") or "", schema)
    try:
        function.describe()
    except (TypeError, AttributeError):
        raise GraftError(f"the parameters of {function.name} are not a JSON schema") from None
    return function


def _standard(schema: Any) -> Any:
    """Some data sets give their schemas Python's names for types."""
    if not isinstance(schema, dict):
        return schema
    schema = {
        key: _standard(value) if key in ("items", "additionalProperties") else value
        for key, value in schema.items()
    }
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _standard(inner) for name, inner in properties.items()}
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = PYTHON_TYPES.get(kind, kind)
    if kind == "any":
        del schema["type"]
    return schema
