"""Task plugins. A package offers one under the entry point group `graft.tasks`."""

from adapters.tasks.base import Example, Input, Task, load_task, task_names
from adapters.tasks.fields import Fields
from adapters.tasks.query import Prompt, Query, Source
from gpt.chat.messages import Message
from gpt.generate.sampling import Sampling

__all__ = [
    "Example",
    "Fields",
    "Input",
    "Message",
    "Prompt",
    "Query",
    "Sampling",
    "Source",
    "Task",
    "load_task",
    "task_names",
]
