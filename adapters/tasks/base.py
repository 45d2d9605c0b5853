"""What a task plugin provides, and how it is found."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from adapters.plugins import load_plugin, plugin_names
from adapters.tasks.fields import Fields
from adapters.tasks.query import Prompt, Query, Source
from gpt.chat.messages import Message, split_reasoning
from gpt.generate.sampling import Sampling

DESIRABLE = "desirable"
MARKS = {DESIRABLE: ("label", "kto_tag", "desirable", "train", "weight")}
"""With this field among a task's columns, the reader leaves out the records where it is false."""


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
    renamed: Mapping[str, str] | None = field(default=None, compare=False)
    """New names for the record's columns, with which it reads alike without `data.columns`."""
    is_plain_text: bool = False
    """Whether the answer is trained on as it is, with no prompt and no template."""
    is_undesirable: bool = False
    """Whether it is blank because its record marks the answer as not to be learned."""

    @property
    def is_blank(self) -> bool:
        return not (self.answers and (self.prompt or self.is_plain_text))

    @property
    def reasons(self) -> bool:
        return bool(split_reasoning(self.answers[0])[0])

    @property
    def questions(self) -> list[str]:
        """The user's messages."""
        return [content for role, content in self.prompt if role == "user"]

    @property
    def group(self) -> str:
        """Its passage or opening, which as a rule must not be on both sides of a split."""
        return folded(self.passage or (self.questions or self.answers)[0])


def folded(text: str) -> str:
    """Without differences of case and spacing."""
    return " ".join(text.lower().split())


class Task(ABC):
    """How records become conversations, what the page asks for, and how answers are scored."""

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

    def score_all(self, answers: Sequence[str], examples: Sequence[Example]) -> dict[str, float]:
        """Metrics that are no mean over the answers."""
        return {}

    def labels(self, examples: Sequence[Example]) -> list[str]:
        """If there are any, they are stored with the adapter, and every answer is one of them."""
        return []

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
        main = inputs[self.inputs[-1].name]
        return [Message("user", self.prompt(inputs))] if main.strip() else []


def task_names() -> list[str]:
    return plugin_names("task")


def load_task(name: str) -> Task:
    return load_plugin("task", name)
