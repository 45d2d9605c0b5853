"""Examples that a Python program holds, handed to the readers of files."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gpt.data.formats.numbers import to_json
from gpt.errors import GraftError
from gpt.storage.files import cache_dir, locked, write_text


def _plain(value: Any) -> Any:
    """NumPy's arrays and numbers, as pandas gives them, become Python's. NaN is an empty cell."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if (value == value) is True else None  # pandas' NA has no truth value


def as_file(examples: Iterable[Mapping[str, Any]]) -> Path:
    """In the cache, and named by its content, so that the same examples resume a run."""
    if hasattr(examples, "iterrows") and hasattr(examples, "to_dict"):  # a pandas DataFrame
        examples = examples.to_dict("records")
    lines = []
    for number, example in enumerate(examples, 1):
        if not isinstance(example, Mapping):
            raise GraftError(
                f"example {number} is a {type(example).__name__}, not a dict: give a list of "
                "dicts, one split of a data set, or a DataFrame"
            )
        lines.append(to_json(_plain(example)) + "\n")
    text = "".join(lines)
    path = cache_dir() / "examples" / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.jsonl"
    with locked(path.parent, wait=True):  # every rank has the same ones
        if not path.exists():
            write_text(path, text)
    return path


def as_source(data: str | Path | Iterable[Mapping[str, Any]]) -> str:
    """What the readers take, for a path or for examples."""
    return str(data if isinstance(data, str | Path) else as_file(data))
