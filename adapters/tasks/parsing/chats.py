"""Conversations as OpenAI and ShareGPT write them, in files and in requests."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from adapters.tasks.base import Example
from adapters.tasks.fields import Fields, as_flag, as_texts, is_empty
from gpt.chat.calls import Call, Function, write_calls
from gpt.chat.messages import Message, Role, UntrainedMessage, is_trained, with_reasoning
from gpt.data.formats.cells import LIST_IN_A_CELL, parsed, parsed_if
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
REASONING = ("reasoning_content", "reasoning", "thinking")
UNTRAINED_IF = dict.fromkeys(
    ("weight", "loss_weight", "train", "training", "loss", "loss_mask", "label"), False
) | {"masked": True}
"""How OpenAI and the fine-tuning libraries mark a turn as not to be learned."""
CHAT_COLUMNS = {
    "system": ("system", "system_prompt"),
    "messages": ("messages", "conversations", "conversation"),
}
_TURN_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_CHAT_IN_A_CELL = re.compile(r"""\[?\s*\{\s*["'](role|content|from|value)["']""")


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _speaker(turn: dict[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from")).strip().lower()


def _is_spoken(turn: dict[str, Any]) -> bool:
    return _speaker(turn) in ROLES and not turn.keys().isdisjoint(_TURN_KEYS - {"role", "from"})


def as_turns(value: Any) -> list[Any]:
    """The turns of a field that holds one or several; none if it holds plain text."""
    found = parsed_if(_CHAT_IN_A_CELL, value)
    if isinstance(found, str):
        return []
    turns = found if isinstance(found, list) else [found]
    if not all(map(_is_turn, turns)):
        return []
    # A text may be JSON about a job's role, or about whom a letter is from.
    return turns if found is value or any(map(_is_spoken, turns)) else []


def _call(call: Any) -> Call:
    call = call.get("function", call)
    arguments = call.get("arguments")
    with suppress(ValueError):
        while arguments and isinstance(arguments, str):  # some exports encode them twice
            arguments = json.loads(arguments)
    if not isinstance(arguments or {}, dict):
        raise GraftError(f"the arguments of {call['name']} are no JSON object: {arguments!r:.60}")
    return Call(call["name"], arguments or {})


def _text_and_reasoning(content: Any) -> tuple[list[str], list[str]]:
    """Of a plain text, or of a list of typed parts."""
    if not isinstance(content, list | dict):
        return as_texts(content, "message"), []
    texts: list[str] = []
    reasoning: list[str] = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _TEXT_PARTS or kind in REASONING:
            keys = [key for key in ("text", "value", "content", kind) if part.get(key) is not None]
            part = part[keys[0]] if keys else part
        (reasoning if kind in REASONING else texts).extend(as_texts(part, "message"))
    return texts, reasoning


def _message(turn: dict[str, Any], ignored: list[str]) -> Message:
    name = _speaker(turn)
    if name not in ROLES:
        raise GraftError(f"a message is from {name!r}, not one of {', '.join(ROLES)}")
    role, calls = ROLES[name], turn.get("tool_calls") or turn.get("function_call")
    if not (calls or "content" in turn or "value" in turn):
        raise GraftError(f"a message has only {', '.join(turn)}: each needs a role and content")
    content = turn.get("content") if "content" in turn or calls else turn["value"]
    if name == "function_call":
        content, calls = None, json.loads(content) if isinstance(content, str) else content
    (texts, reasoning), kind = _text_and_reasoning(content), Message
    for key, value in turn.items():
        if key in _TURN_KEYS or is_empty(value):
            continue
        if key in REASONING and role == "assistant" and isinstance(value, str):
            reasoning += [text for text in as_texts(value, key) if text not in reasoning]
        elif key not in UNTRAINED_IF or as_flag(value) is None:
            ignored.append(key)
        elif as_flag(value) == UNTRAINED_IF[key]:
            kind = UntrainedMessage
    text = "\n".join(texts)
    if calls:
        text = write_calls(text, list(map(_call, calls if isinstance(calls, list) else [calls])))
    return kind(role, with_reasoning("\n".join(reasoning), text) if reasoning else text)


def read_messages(turns: Any, ignored: list[str] | None = None) -> list[Message]:
    """OpenAI's `role` and `content`, or ShareGPT's `from` and `value`.

    A turn's keys that have no place in a message are added to `ignored`.
    """
    turns, ignored = parsed(turns), [] if ignored is None else ignored
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise GraftError("the messages are not a list of objects")
    if any("tool_call_id" in turn for turn in turns):
        turns = _results_in_order(turns)
    return [_message(turn, ignored) for turn in turns]


def _results_in_order(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """That of their calls, since a message keeps no id to tell which one it answers."""
    ordered: list[dict[str, Any]] = []
    for are_results, group in groupby(turns, lambda turn: _speaker(turn) == "tool"):
        calls = ordered[-1].get("tool_calls") if are_results and ordered else None
        places = {
            call.get("id"): n for n, call in enumerate(calls if isinstance(calls, list) else ())
        }
        ordered += sorted(group, key=lambda turn: places.get(turn.get("tool_call_id"), 0))
    return ordered


def read_request(turns: Sequence[Any]) -> list[Message]:
    """A last message of the assistant's is to be continued, so its end stays as it was written."""
    messages = read_messages([*turns])
    if (
        messages
        and messages[-1].role == "assistant"
        and isinstance(given := turns[-1].get("content"), str)
    ):
        messages[-1] = Message("assistant", messages[-1].content + given[len(given.rstrip()) :])
    return messages


def messages_in(fields: Fields, name: str, turns: Any = None) -> list[Message]:
    """Those of a field, whose value the caller may already have made into `turns`."""
    value, ignored = fields.value(name), list[str]()
    messages = read_messages(turns or value, ignored)
    if ignored:
        fields.ignored += (f"{fields.column(name)}.{key}" for key in dict.fromkeys(ignored))
    return messages


def system_in(fields: Fields) -> list[Message]:
    return [Message("system", text)] if (text := fields.optional_text("system")) else []


def history_in(fields: Fields) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's pairs. A text of that name is something else."""
    history = parsed_if(LIST_IN_A_CELL, fields.peek("history"))
    if not isinstance(history, list):
        return []
    turns = []
    for item in history:
        if isinstance(item, list | tuple) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "gpt", "content": item[1]}]
        elif _is_turn(item):
            turns.append(item)
        else:
            return []
    return messages_in(fields, "history", turns or history) if history else []


def with_answer(messages: list[Message], fields: Fields, name: str) -> list[Message]:
    """The chat with the answer that its record has in a column of its own.

    A chat that is already answered takes only a pair's chosen side, or what the user named.
    """
    if is_empty(value := fields.peek(name)):
        return messages
    is_answered = bool(messages) and messages[-1].role == "assistant"
    if is_answered and name not in fields.named and fields.column(name) != "chosen":
        return messages
    if turns := as_turns(value):
        answer = messages_in(fields, name, turns)
    else:
        answer = [Message("assistant", text) for text in fields.texts(name)[:1]]
    asked = messages[:-1] if is_answered else messages
    if is_answered and messages[-1:] != answer[-1:]:
        fields.ignored.append(f"the last answer of the chat, for {fields.column(name)}")
    # A side of a pair often repeats the prompt, with or without its system message.
    if answer and answer[0].role in ("system", "user"):
        if any(m.content and m not in answer for m in asked if m.role != "system"):
            fields.ignored.append(f"the prompt, for the one in {fields.column(name)}")
        asked = [message for message in asked if message.role == "system" and message not in answer]
    return asked + answer


def last_exchange(messages: Sequence[Message], fields: Fields) -> Example:
    """Up to the last answer that is to be learned. Earlier ones stay in the prompt."""
    kept, is_marked = list(messages), False
    while kept and not (is_trained(kept[-1]) and kept[-1].content):
        last = kept.pop()
        is_marked |= last.role == "assistant" and not is_trained(last)
    if not any(role == "user" and content for role, content in kept):
        return Example([], [], is_undesirable=is_marked)
    if any(content for _, content in messages[len(kept) :]):
        fields.ignored.append("messages after the last answer to learn")
    return Example(kept[:-1], [kept[-1].content])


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
