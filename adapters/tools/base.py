"""What a tool plugin provides, and running the calls that a model makes."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from adapters.plugins import load_plugin, plugin_names
from adapters.retrieval.passages import Search
from gpt.chat.calls import Call, Function
from gpt.errors import GraftError

MAX_RESULT_CHARS = 2000


class Tool(ABC):
    description: ClassVar[str]
    parameters: ClassVar[Mapping[str, Any]]
    """A JSON schema, which the arguments of every call fit."""
    uses_search: ClassVar[bool] = False
    """Such a tool is offered only where there is an index."""

    @abstractmethod
    def run(self, arguments: Mapping[str, Any], search: Search | None) -> str:
        """The result, for the model to read. So is the message of a `GraftError`."""


def installed_functions(search: Search | None) -> list[Function]:
    tools: dict[str, Tool] = {name: load_plugin("tool", name) for name in plugin_names("tool")}
    return [
        Function(name, tool.description, tool.parameters)
        for name, tool in tools.items()
        if search or not tool.uses_search
    ]


def run_call(call: Call, search: Search | None) -> str:
    try:
        result: str = load_plugin("tool", call.name).run(call.arguments, search)
    except GraftError as error:
        result = f"error: {error}"
    except Exception:  # a third party's code, whose message may hold anything
        logging.getLogger(__name__).exception("the tool %s failed", call.name)
        result = "error: the tool failed"
    return result if len(result) <= MAX_RESULT_CHARS else f"{result[:MAX_RESULT_CHARS]}..."
