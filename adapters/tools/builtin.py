"""The tools that come with Graft: a calculator, and a search of the index."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from decimal import Decimal, DecimalException, localcontext
from typing import Any

from adapters.retrieval.passages import Search
from adapters.tools.base import Tool
from gpt.errors import GraftError

MAX_EXPRESSION_CHARS = 200
OPERATIONS: dict[type, Callable[..., Decimal]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def _one_text(name: str) -> dict[str, Any]:
    properties = {name: {"type": "string", "maxLength": MAX_EXPRESSION_CHARS}}
    return {"type": "object", "properties": properties, "required": [name]}


def _value(node: ast.expr, source: str) -> Decimal:
    match node:
        case ast.Constant(int() | float()):
            return +Decimal(ast.get_source_segment(source, node) or "")
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATIONS:
            return OPERATIONS[type(sign)](_value(operand, source))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATIONS:
            return OPERATIONS[type(sign)](_value(left, source), _value(right, source))
    raise SyntaxError


class Calculator(Tool):
    """Decimals of a fixed size: 0.1 + 0.2 is 0.3, and no operation can take long."""

    description = "Works out arithmetic."
    parameters = _one_text("expression")

    def run(self, arguments: Mapping[str, Any], search: Search | None) -> str:
        if len(source := str(arguments["expression"])) > MAX_EXPRESSION_CHARS:
            raise GraftError(f"an expression has up to {MAX_EXPRESSION_CHARS} characters")
        source = re.sub(r"(?<=\d),(?=\d{3}\b)|\$", "", source).replace("^", "**").strip()
        try:
            with localcontext(prec=50, Emax=99, Emin=-99) as context:
                value = _value(ast.parse(source, mode="eval").body, source)
                context.prec = max(12, min(value.adjusted() + 5, 50))
                if value.is_finite():
                    return f"{(value + 0).normalize():f}"
        except (SyntaxError, ValueError):
            raise GraftError("use numbers, + - * / ^ and brackets") from None
        except DecimalException:
            pass
        raise GraftError("that is undefined or too large")


class IndexSearch(Tool):
    description = "Searches the user's documents."
    parameters = _one_text("query")
    uses_search = True

    def run(self, arguments: Mapping[str, Any], search: Search | None) -> str:
        found = search(arguments["query"], 2) if search else ()
        return "\n\n".join(f"{one.source}: {one.text}" for one in found) or "Nothing was found."
