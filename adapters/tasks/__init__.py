"""Task plugins. A package offers one under the entry point group `graft.tasks`."""

from adapters.tasks.base import Example, Fields, Input, Task, load_task, task_names

__all__ = ["Example", "Fields", "Input", "Task", "load_task", "task_names"]
