"""Finding what installed packages offer, Graft's own included, by entry point."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from gpt.errors import GraftError


def plugin_names(kind: str) -> list[str]:
    return sorted(entry_points(group=f"graft.{kind}s").names)


@cache
def load_plugin(kind: str, name: str) -> Any:
    if name not in (names := plugin_names(kind)):
        raise GraftError(f"no {kind} called {name} is installed; there are {', '.join(names)}")
    try:
        return entry_points(group=f"graft.{kind}s")[name].load()()
    except Exception as error:  # a third party's code
        raise GraftError(f"the plugin for the {kind} {name} does not load: {error!r}") from error
