"""Tasks in the user's own files. Only what the user typed comes here, and never a manifest."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from adapters.plugins import add_plugin_file
from adapters.tasks import Task, load_task, task_names
from gpt.errors import GraftError


def task_name(task: str) -> str:
    """Of a task or its file, as an adapter stores it."""
    return Path(task).stem if task.endswith(".py") else task


def open_task(task: str, other_names: Sequence[str] = ()) -> Task:
    """An installed task, or the one in a Python file. An error offers `other_names` too."""
    if task.endswith(".py"):
        add_task_files(task)
    elif task not in task_names():
        raise GraftError(
            f"there is no task called {task}; choose from "
            f"{', '.join([*other_names, *task_names()])}, or name a file such as ./my_task.py"
        )
    return load_task(task_name(task))


def add_task_files(files: str | Path | Iterable[str | Path]) -> None:
    """From now on, this process knows their tasks by name."""
    paths = [Path(f).expanduser() for f in ([files] if isinstance(files, str | Path) else files)]
    for path in paths:
        if any(other.stem == path.stem and other != path for other in paths):
            raise GraftError(f"two files give a task called {path.stem}: name only one")
        if not hasattr(add_plugin_file("task", path, Task), "columns"):
            raise GraftError(f"{path}: the task has no `columns`")
