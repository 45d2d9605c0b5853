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
from adapters.tools.grammar import constraint_for, label_grammar
from gpt.chat.messages import split_reasoning, trim
from gpt.errors import GraftError
from gpt.generate.engine import PromptTooLongError
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling


@dataclass(frozen=True)
class TaskResult:
    metrics: dict[str, float]
    answers: list[tuple[Example, str]]


def _fitted_request(
    example: Example, fitter: Fitter, sampling: Sampling, served: ServedModel, labels: list[str]
) -> Request:
    context, tokenizer = fitter.max_length, fitter.tokenizer
    prompt = fitter.prompt(example, fitter.room_beside(sampling.max_new_tokens))
    if prompt is None:
        raise PromptTooLongError(fitter.length(example.prompt), context)
    ids, trained = fitter.template.encode(
        [*prompt, Message("assistant", example.answers[0])], tokenizer
    )
    start, form = (
        len(ids) - trained[::-1].index(False),
        fitter.template.answer_form(prompt, tokenizer),
    )
    constraint = constraint_for(label_grammar(labels, form.lead), tokenizer) if labels else None
    reference = ids[start : context + 1]
    return Request(ids[:start], sampling, served.adapter, constraint, reference, form=form)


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
    template = template_of(served.manifest, assistant.tokenizer).thinking(
        any(e.reasons for e in examples)
    )
    fitter, labels = Fitter(template, assistant.tokenizer, engine.context), task.labels(examples)
    if labels and served.manifest and served.manifest.labels:
        labels = served.manifest.labels
    generations, exchanges = {}, {}
    for index, example in enumerate(examples):
        if example.query and (search or task.uses_tools):
            query = replace(example.query, search=search)
            exchanges[index] = Exchange(engine, served, query, sampling, task, may_forget=True)
            continue
        with suppress(PromptTooLongError):
            request = _fitted_request(example, fitter, sampling, served, labels)
            generations[index] = engine.submit(request)
    engine.complete([])
    losses = [generation.reference_loss for generation in generations.values()]
    counts = [len(generation.request.reference) for generation in generations.values()]
    deque(run_exchanges(engine, [*exchanges.values()], PromptTooLongError), maxlen=0)
    generations |= {index: e.generation for index, e in exchanges.items() if e.generation}
    if not generations:
        raise GraftError(f"no example's question fits the model's {engine.context} tokens")

    texts = [""] * len(examples)
    for index, generation in generations.items():
        has_reasoning, text = examples[index].reasons, trim(generation.text)
        texts[index] = text if has_reasoning else split_reasoning(text)[1]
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
    metrics |= task.score_all(texts, examples)
    if losses:
        metrics |= mean_loss(losses, counts)
    return TaskResult(metrics, list(zip(examples, texts, strict=True)))
