"""Lists and objects that were written into a cell of a table, as JSON or by pandas."""

import ast
import re
from contextlib import suppress
from typing import Any

from gpt.data.formats.numbers import JSON_DECODER, RepeatedKeyError
from gpt.errors import GraftError

TEXTS_IN_A_CELL = re.compile(r"""\s*\[\s*(['"]|\]\s*$)""")
LIST_IN_A_CELL = re.compile(r"\s*\[")
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM_END = re.compile(rf"""({_STRING}|[}})\]])(\s+(?=['"{{\[]|array\())?""")


class _ArraysAsLists(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def parsed(value: Any) -> Any:
    """The structure that `value` is, or that it is the text of."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        try:
            return JSON_DECODER.decode(value)
        except RepeatedKeyError as error:
            raise GraftError(str(error)) from None
    # NumPy prints no commas, and Python would join ['a' 'b'] into one string.
    source = _ITEM_END.sub(lambda end: end[1] + "," * bool(end[2]), value.strip())
    try:
        return ast.literal_eval(_ArraysAsLists().visit(ast.parse(source, mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise GraftError(f"{value!r:.60} is not a list or object in JSON or Python") from None


def parsed_if(opening: re.Pattern[str], value: Any) -> Any:
    """For a field that may also be plain text: a structure only if it opens like one and is one."""
    if isinstance(value, str) and opening.match(value):
        with suppress(GraftError):
            return parsed(value)
    return value
