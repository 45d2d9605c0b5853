"""Finding plugins: those of installed packages, Graft's own included, and the user's files."""

import runpy
import traceback
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from gpt.errors import GraftError

MODULE = "graft_plugin"
"""The `__name__` of a plugin's file."""
_from_files: dict[tuple[str, str], Any] = {}
"""By kind and name."""


def _installed(kind: str) -> set[str]:
    return entry_points(group=f"graft.{kind}s").names


def plugin_names(kind: str) -> list[str]:
    return sorted(_installed(kind) | {name for its, name in _from_files if its == kind})


def load_plugin(kind: str, name: str) -> Any:
    """`name` may come from a stranger's adapter, so it is never taken for a path."""
    return _from_files.get((kind, name)) or _load_installed(kind, name)


@cache
def _load_installed(kind: str, name: str) -> Any:
    if name not in (names := plugin_names(kind)):
        hint = (
            ". If it is in a file, generate, chat, eval and serve take that as --task-file, "
            "and Python as task_files="
        )
        raise GraftError(
            f"no {kind} called {name} is installed; there are {', '.join(names)}"
            + hint * (kind == "task")
        )
    try:
        return entry_points(group=f"graft.{kind}s")[name].load()()
    except Exception as error:  # a third party's code
        raise GraftError(f"the plugin for the {kind} {name} does not load: {error!r}") from error


def add_plugin_file(kind: str, path: Path, base: type) -> Any:
    """Run a file that the user has named. Its subclass of `base` takes the name of the file."""
    if not path.is_file():
        raise GraftError(f"{path}: no such file")
    if path.stem in _installed(kind):  # its adapters would get that one, and no error
        raise GraftError(f"{path}: there is a {kind} called {path.stem} already: rename the file")
    try:
        defined = runpy.run_path(str(path), run_name=MODULE).values()
        classes = {c for c in defined if isinstance(c, type) and c.__module__ == MODULE}
        last = {c for c in classes if issubclass(c, base) and not c.__subclasses__()}
        plugins = [plugin() for plugin in last]
    except Exception as error:  # the user's code
        if isinstance(error, SyntaxError) and error.filename == str(path):
            raise GraftError(f"{path}, line {error.lineno}: {error.msg}") from error
        raise GraftError(f"{line_in_plugin(error) or path}: {error!r}") from error
    if len(plugins) != 1:
        raise GraftError(f"{path} must define one subclass of {base.__name__}, not {len(plugins)}")
    _from_files[kind, path.stem] = plugins[0]
    return plugins[0]


def line_in_plugin(error: BaseException) -> str | None:
    """The innermost line of a plugin's file that `error` came through."""
    places = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == MODULE
    ]
    return places[-1] if places else None
