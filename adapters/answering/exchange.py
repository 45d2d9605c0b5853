"""One query and its reply: from a task's prompt to the engine's request, and round by round
through the tools that the reply calls."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from adapters.answering.assistant import ServedModel
from adapters.answering.fitting import Fitter, without_oldest_turn
from adapters.manifest import template_of
from adapters.tasks import Message, Query, Source, Task
from adapters.tools.base import installed_functions, run_call
from adapters.tools.grammar import call_grammar, constraint_for, label_grammar
from gpt.chat.calls import read_calls
from gpt.errors import GraftError
from gpt.generate.engine import Engine, PromptTooLongError
from gpt.generate.request import Generation, Request, continuation_prompt
from gpt.generate.sampling import Sampling

MAX_PROMPT_CHARS = 1_000_000
MAX_ROUNDS = 8


def check_size(texts: Iterable[str], most: int = MAX_PROMPT_CHARS) -> None:
    """Before any time is spent on them."""
    if (characters := sum(map(len, texts))) > most:
        raise PromptTooLongError(characters, most, "characters")


def with_installed_tools(query: Query, served: ServedModel) -> Query:
    uses_tools = served.task and served.task.uses_tools
    return replace(query, functions=installed_functions(query.search)) if uses_tools else query


@dataclass
class Exchange:
    engine: Engine
    served: ServedModel
    query: Query
    sampling: Sampling
    task: Task | None = None
    """By default the one that the adapter was trained for."""
    may_forget: bool = False
    """Whether a chat drops its oldest turns to fit. The message itself is never cut."""
    thinks: bool | None = None
    """Turns a model's reasoning on or off."""
    forgotten: int = 0
    unread: int = 0
    """Earlier messages that the task has no place for."""
    rounds: int = 0
    generation: Generation | None = None
    _sources: Sequence[Source] = field(default=(), init=False)

    def __post_init__(self) -> None:
        self.task = self.task or self.served.task

    def __iter__(self) -> Iterator[Request]:
        """The tool loop. Whoever runs a round's request puts the result in `generation`."""
        yield self.request()
        while self.generation and self.run_tools(self.generation.text):
            yield self.request()

    def request(self) -> Request:
        """For the next round."""
        query, tokenizer, context = self.query, self.engine.tokenizer, self.engine.context
        said = [content for _, content in (*query.history, *query.steps)]
        check_size([*said, *query.inputs.values()])
        if self.task is None:
            turns = [*said[: len(query.history)], query.inputs["text"], *said[len(query.history) :]]
            prompt_ids = continuation_prompt(tokenizer, "\n\n".join(turns))
            return Request(prompt_ids, self.sampling, self.served.adapter, slide=True)
        if not self.task.ask(**query.inputs):
            raise GraftError(f"the {self.task.inputs[-1].label.lower()} is empty")
        template = template_of(self.served.manifest, tokenizer)
        template = template if self.thinks is None else template.thinking(self.thinks)
        fitter = Fitter(template, tokenizer, context)
        room = fitter.room_beside(self.sampling.max_new_tokens)

        def fits(messages: Sequence[Message]) -> bool:
            return fitter.length(messages) <= room

        prompt = self.task.compose(query, fits)
        while self.may_forget and not fits(prompt.messages):
            if not (shorter := without_oldest_turn([*query.history, Message("user", "")])):
                break
            query = replace(query, history=shorter[:-1])
            prompt, self.forgotten = self.task.compose(query, fits), self.forgotten + 1
        self.query, self._sources = query, prompt.sources
        self.unread = len(set(query.history) - set(prompt.messages))
        form, grammar = template.answer_form(prompt.messages, tokenizer), prompt.grammar
        if not grammar and self.task.uses_tools and query.functions:
            rules = query.functions, query.must_call, query.parallel_calls
            grammar = call_grammar(*rules, form, tokenizer)
        elif not grammar and self.served.manifest and (labels := self.served.manifest.labels):
            grammar = label_grammar(labels, form.lead)
        constraint = constraint_for(grammar, tokenizer) if grammar else None
        prompt_ids = template.prompt(prompt.messages, tokenizer)
        return Request(prompt_ids, self.sampling, self.served.adapter, constraint, form=form)

    @property
    def answer(self) -> str:
        if self.generation and self.generation.finish_reason == "error":
            raise GraftError("the model's numbers overflowed: try --dtype float32")
        return self.generation.text if self.generation else ""

    def sources(self, answer: str) -> Sequence[Source]:
        return self.task.cite(answer, self._sources) if self.task else ()

    def run_tools(self, answer: str) -> bool:
        """Carry out the answer's calls, if they are ours. Returns whether to go another round."""
        query, calls = self.query, read_calls(answer)[1]
        self.rounds += 1
        if not (calls and query.functions) or self.rounds == MAX_ROUNDS:
            return False
        ours = [one.name for one in installed_functions(query.search) if one in query.functions]
        if any(call.name not in ours for call in calls):
            return False
        results = [Message("tool", run_call(call, query.search)) for call in calls]
        steps = [*query.steps, Message("assistant", answer), *results]
        self.query = replace(query, steps=steps, must_call=False)
        return True


def run_exchanges(
    engine: Engine, exchanges: Sequence[Exchange], *skipping: type[Exception]
) -> Iterator[None]:
    """As one batch, yielding after each step. An error in `skipping` ends only its exchange."""
    going = [(exchange, iter(exchange)) for exchange in exchanges]
    while going:
        begun, going = going, []
        for exchange, rounds in begun:
            with suppress(StopIteration, *skipping):
                exchange.generation = engine.submit(next(rounds))
                going.append((exchange, rounds))
        yield from engine.steps([e.generation for e, _ in going if e.generation])
        if going:
            yield  # another caller's steps may have finished them
