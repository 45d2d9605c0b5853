"""Tools that a model may call. A package offers one under the entry point group `graft.tools`."""

from adapters.tools.base import Tool
from gpt.chat.calls import Call, Function

__all__ = ["Call", "Function", "Tool"]
