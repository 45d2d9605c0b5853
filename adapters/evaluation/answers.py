"""Scoring a model or an adapter on a task's examples."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from adapters.answering.assistant import Assistant, ServedModel
from adapters.answering.exchange import Exchange, run_exchanges
from adapters.answering.fitting import Fitter
from adapters.evaluation.likelihood import mean_loss, mean_with_error
from adapters.manifest import template_of
from adapters.retrieval.passages import Search
from adapters.tasks import Example, Message, Task
from gpt.chat.template import trim
from gpt.errors import GraftError
from gpt.generate.engine import PromptTooLongError
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling


@dataclass(frozen=True)
class TaskResult:
    metrics: dict[str, float]
    answers: list[tuple[Example, str]]


def _fitted_request(
    example: Example, fitter: Fitter, sampling: Sampling, served: ServedModel
) -> Request:
    context = fitter.max_length
    prompt = fitter.prompt(example, fitter.room_beside(sampling.max_new_tokens))
    if prompt is None:
        raise PromptTooLongError(fitter.length(example.prompt), context)
    start = len(fitter.template.encode(prompt, fitter.tokenizer)[0])
    answer = Message("assistant", example.answers[0])
    ids = fitter.template.encode([*prompt, answer], fitter.tokenizer)[0]
    return Request(ids[:start], sampling, served.adapter, reference=ids[start : context + 1])


def evaluate_task(
    assistant: Assistant,
    served: ServedModel,
    task: Task,
    examples: Sequence[Example],
    search: Search | None = None,
    left_out: int = 0,
) -> TaskResult:
    """Greedy answers. An example whose question does not fit scores 0.

    Those that search or call tools are answered as the server would, and have no loss.
    `left_out` counts the rows of the data that made no example.
    """
    if not examples:
        raise GraftError("the data has no example with both a prompt and an answer")
    engine, sampling = assistant.engine, replace(task.sampling, temperature=0)
    fitter = Fitter(template_of(served.manifest), assistant.tokenizer, engine.context)
    generations, exchanges = {}, {}
    for index, example in enumerate(examples):
        if example.query and (search or task.uses_tools):
            query = replace(example.query, search=search)
            exchanges[index] = Exchange(engine, served, query, sampling, task, may_forget=True)
            continue
        with suppress(PromptTooLongError):
            generations[index] = engine.submit(_fitted_request(example, fitter, sampling, served))
    engine.complete([])
    losses = [generation.reference_loss for generation in generations.values()]
    counts = [len(generation.request.reference) for generation in generations.values()]
    deque(run_exchanges(engine, [*exchanges.values()], PromptTooLongError), maxlen=0)
    generations |= {index: e.generation for index, e in exchanges.items() if e.generation}
    if not generations:
        raise GraftError(f"no example's question fits the model's {engine.context} tokens")

    texts = {index: trim(generation.text) for index, generation in generations.items()}
    scores = [
        task.score_example(texts[index], examples[index])
        | {"stopped": 100.0 * (generation.finish_reason == "stop")}
        for index, generation in generations.items()
    ]
    too_long = len(examples) - len(scores)
    metrics: dict[str, float] = {"examples": len(examples), "left_out": left_out}
    metrics["too_long"] = too_long
    for name in dict.fromkeys(name for score in scores for name in score):
        values = [score[name] for score in scores if name in score]
        metrics |= mean_with_error(name, values + [0.0] * too_long * (len(values) == len(scores)))
    if losses:
        metrics |= mean_loss(losses, counts)
    return TaskResult(metrics, [(example, texts.get(i, "")) for i, example in enumerate(examples)])
