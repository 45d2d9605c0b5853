"""A record as a task reads it. What the task never asks for is reported as ignored."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gpt.chat.messages import trim
from gpt.errors import GraftError

Columns = Mapping[str, Sequence[str]]
"""For each field, the columns that may hold it."""
FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class WatchedRecord(dict[str, Any]):
    """Notes in `read` the columns that are taken from it by name."""

    __slots__ = ("read",)

    def __init__(self, record: Mapping[str, Any], read: dict[str, str]) -> None:
        super().__init__(record)
        self.read = read

    def __getitem__(self, column: str) -> Any:
        value = super().__getitem__(column)
        self.read.setdefault(column, column)
        return value

    def get(self, column: str, default: Any = None) -> Any:
        return self[column] if column in self else default  # noqa: SIM401


class Fields:
    """A record's values under a task's names, whatever the file calls its columns."""

    def __init__(
        self,
        record: Mapping[str, Any],
        columns: Columns,
        present: Columns | None = None,
        named: Collection[str] = (),
    ) -> None:
        """The reader works out `present` once for many records."""
        self._record, self.columns = record, columns
        self._present = present or present_columns(record, columns)
        self.named = named
        """The fields whose column the user chose."""
        self.read: dict[str, str] = {}
        """The field that each column was taken for."""
        self.ignored: list[str] = []
        """Parts of those columns that the task has no place for."""

    @property
    def record(self) -> Mapping[str, Any]:
        return WatchedRecord(self._record, self.read)

    def __contains__(self, name: str) -> bool:
        return bool(self._present.get(name))

    def column(self, name: str) -> str:
        """The one that holds the field in this record."""
        present = self._present[name]
        if len(present) == 1:
            return present[0]
        if not present:
            usual = f" ({', '.join(self.columns[name])})" if self.columns[name] else ""
            raise GraftError(
                f"no column for the {name}{usual} among "
                f"{', '.join(self._record)}; name one with data.columns.{name}"
            )
        return next((c for c in present if not is_empty(self._record[c])), present[0])

    def peek(self, name: str) -> Any:
        """The value or None, for a task that has yet to decide whether it uses it."""
        return self._record[self.column(name)] if self._present.get(name) else None

    def value(self, name: str) -> Any:
        """As it is in the file. A missing column is an error; ask with `in` for optional ones."""
        column = self.column(name)
        self.read.setdefault(column, name)
        return self._record[column]

    def value_for_text(self, name: str) -> Any:
        """Of an object only `text` is read, so its other keys are noted as ignored."""
        value = self.value(name)
        if not isinstance(value, str):
            keys = dict.fromkeys(_keys_beside_text(value))
            self.ignored += (f"{self.column(name)}.{key}" for key in keys)
        return value

    def text(self, name: str) -> str:
        """A list is taken for sentences, and joined."""
        return as_text(self.value_for_text(name), name)

    def texts(self, name: str) -> list[str]:
        """The value's strings that are not blank."""
        return as_texts(self.value_for_text(name), name)

    def optional_text(self, name: str) -> str:
        return self.text(name) if self._present.get(name) else ""


def _keys_beside_text(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [key for key, item in value.items() if key != "text" and not is_empty(item)]
    items = value if isinstance(value, list) else ()
    return [key for item in items if not isinstance(item, str) for key in _keys_beside_text(item)]


def present_columns(record: Collection[str], columns: Columns) -> dict[str, list[str]]:
    """A column that is one field's first choice is left to it by any field that has another."""
    present = {name: [c for c in names if c in record] for name, names in columns.items()}
    for name, found in present.items():
        taken = {other[0] for field, other in present.items() if other and field != name}
        present[name] = [column for column in found if column not in taken] or found[:1]
    return present


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value == []  # tables hold NaN for an empty cell


def as_flag(value: Any) -> bool | None:
    """None unless it is true, false, 1 or 0, as JSON or a table writes them."""
    return FLAGS.get(str(value).strip().lower())


def as_texts(value: Any, name: str) -> list[str]:
    if not isinstance(value, str):
        if isinstance(value, list):
            return [text for item in value for text in as_texts(item, name)]
        if isinstance(value, dict):
            if "text" not in value:
                raise GraftError(f"the {name} is not text: {value!r:.60}")
            return as_texts(value["text"], name)
        if isinstance(value, bool):
            return [str(value).lower()]  # as JSON writes it
        if is_empty(value):
            return []
    text = trim(str(value).replace("\r\n", "\n").encode(errors="replace").decode())
    return [text] if text else []


def as_text(value: Any, name: str) -> str:
    texts = as_texts(value, name)
    return texts[0] if len(texts) == 1 else " ".join(map(str.lstrip, texts))
