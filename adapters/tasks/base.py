"""What a task plugin provides, and how it is found."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from adapters.plugins import load_plugin, plugin_names
from adapters.tasks.query import Prompt, Query, Source
from adapters.template import Message
from gpt.data.records import column_name
from gpt.errors import GraftError
from gpt.generate.sampling import Sampling


@dataclass(frozen=True)
class Input:
    """A box on the page."""

    name: str
    label: str
    lines: int = 1


@dataclass(frozen=True)
class Example:
    prompt: Sequence[Message]
    answers: Sequence[str]
    """The first is trained on; an evaluation accepts any."""
    passage: str = ""
    """The part of the last message that may be shortened to fit.

    Examples that share a passage go to the same split.
    """
    evidence: str = ""
    """What a shortened passage keeps; by default the answer, if it is there."""
    declines: bool = False
    """Whether the answer says that there is none."""
    query: Query | None = None
    """How it would be put to the server, for tasks that search or call tools there."""
    key: Any = None
    """Whatever else `score_example` needs."""
    record: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """What it was read from. The reader fills this in."""

    @property
    def is_blank(self) -> bool:
        return not (self.prompt and self.answers)

    @property
    def group(self) -> str:
        """Examples with the same group must not be on both sides of a split."""
        asked = next(content for role, content in self.prompt if role == "user")
        return " ".join((self.passage or asked).lower().split())


class Fields:
    """A record's values under a task's names, whatever the file calls its columns."""

    def __init__(self, record: Mapping[str, Any], columns: Mapping[str, Sequence[str]]) -> None:
        self.record, self.columns = record, columns

    def __contains__(self, name: str) -> bool:
        return any(column in self.record for column in self.columns[name])

    def value(self, name: str) -> Any:
        """As it is in the file. A missing column is an error; ask with `in` for optional ones."""
        for column in self.columns[name]:
            if column in self.record:
                return self.record[column]
        raise GraftError(
            f"no column for the {name} ({', '.join(self.columns[name])}) among "
            f"{', '.join(self.record)}; name one with data.columns.{name}"
        )

    def text(self, name: str) -> str:
        """A list is taken for sentences, and joined."""
        return " ".join(self.texts(name))

    def texts(self, name: str) -> list[str]:
        """The value's strings that are not blank."""
        return as_texts(self.value(name), name)


def as_texts(value: Any, name: str) -> list[str]:
    if isinstance(value, list):
        return [text for item in value for text in as_texts(item, name)]
    if isinstance(value, dict):
        if "text" not in value:
            raise GraftError(f"the {name} is not text: {value!r:.60}")
        return as_texts(value["text"], name)
    if value is None or value != value:  # tables hold NaN for an empty cell
        return []
    text = str(value).replace("\r\n", "\n").encode(errors="replace").decode().strip()
    return [text] if text else []


class Task(ABC):
    """How records become conversations, what the page asks for, and how answers are judged."""

    columns: ClassVar[Mapping[str, Sequence[str]]]
    """Each field that `example` reads, with the column names that files use for it."""
    inputs: ClassVar[Sequence[Input]] = (Input("text", "Message"),)
    """The arguments of `prompt`."""
    sampling: ClassVar[Sampling] = Sampling(temperature=0)
    conversational: ClassVar[bool] = False
    """Whether earlier turns are part of the prompt."""
    uses_search: ClassVar[bool] = False
    uses_tools: ClassVar[bool] = False
    samples: ClassVar[Sequence[Mapping[str, str]]] = ()
    """Inputs that the page offers to try."""
    phrasings: ClassVar[Sequence[str]] = ()
    """Ways that people type the inputs as one text, such as "tl;dr: {text}", for `auto`."""
    cue: ClassVar[str | None] = None
    """A regular expression for words at either end of a text that ask for this task."""

    @abstractmethod
    def example(self, fields: Fields) -> Example:
        """A record with no prompt or no answer is counted and left out."""

    @abstractmethod
    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        """Metrics for one answer, from 0 to 100."""

    def score_example(self, answer: str, example: Example) -> dict[str, float]:
        """For scores that need more than the references."""
        return self.score(answer, example.answers)

    def arrange(self, examples: Iterable[Example]) -> Iterable[Example]:
        """For examples that are made of several records."""
        return examples

    def compose(self, query: Query, fits: Callable[[Sequence[Message]], bool]) -> Prompt:
        """The prompt for serving. `fits` says whether messages leave room for an answer."""
        earlier = [m for m in query.history if self.conversational or m.role == "system"]
        return Prompt([*earlier, *self.ask(**query.inputs), *query.steps])

    def cite(self, answer: str, sources: Sequence[Source]) -> Sequence[Source]:
        """The prompt's sources, with those that `answer` names marked."""
        return sources

    def prompt(self, inputs: Mapping[str, str]) -> str:
        """The user's message."""
        return "\n\n".join(text for text in inputs.values() if text)

    def parse(self, text: str) -> dict[str, str]:
        """The inputs in one piece of text, as the command line and the API give it."""
        return {box.name: "" for box in self.inputs} | {self.inputs[-1].name: text}

    def unnest(self, record: dict[str, Any]) -> Iterable[dict[str, Any]]:
        """For formats that hold several examples in one record."""
        yield record

    def ask(self, **inputs: str) -> list[Message]:
        """The one-message conversation for `inputs`; none if the last and main one is blank."""
        return (
            [Message("user", self.prompt(inputs))] if inputs[self.inputs[-1].name].strip() else []
        )

    def columns_with(self, chosen: Mapping[str, str]) -> dict[str, Sequence[str]]:
        """`columns`, with the user's choices in place of the usual names."""
        if unknown := chosen.keys() - self.columns.keys():
            raise GraftError(
                f"data.columns: {min(unknown)} is not one of {', '.join(self.columns)}"
            )
        taken = {column_name(column) for column in chosen.values()}
        usual = {name: [c for c in names if c not in taken] for name, names in self.columns.items()}
        return usual | {name: [column_name(column)] for name, column in chosen.items()}


def task_names() -> list[str]:
    return plugin_names("task")


def load_task(name: str) -> Task:
    task: Task = load_plugin("task", name)
    return task
