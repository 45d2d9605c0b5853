"""Numbers that keep their spelling, through reading JSON and writing it again."""

import json
from typing import Any


class Number(float):
    """A float whose `str` is the text that the file has, such as 1.50 or 1e3."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


def _parse_float(text: str) -> float:
    """Most need no `Number`, and millions of those would slow the garbage collector."""
    value = float(text)
    return value if repr(value) == text else Number(text)


class RepeatedKeyError(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` by itself keeps the last of a key's values, and drops the others."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise RepeatedKeyError(f"an object has two values for {key!r:.40}: keep one")
    return fields


JSON_DECODER = json.JSONDecoder(parse_float=_parse_float, object_pairs_hook=_object)


def to_json(value: Any) -> str:
    """What `json.dumps(value, default=str)` gives, with each `Number` as it was written."""
    if isinstance(value, Number):
        return value.text
    if isinstance(value, dict):
        pairs = (f"{json.dumps(str(key))}: {to_json(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(to_json, value))}]"
    return json.dumps(value, default=str)
