"""Scoring a model or an adapter on a task's examples."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

from adapters.assistant import Assistant, Voice
from adapters.examples import Entry
from adapters.fitting import Fitter
from adapters.tasks import Example, Task
from adapters.template import ChatTemplate
from gpt.errors import GraftError
from gpt.evaluation.likelihood import mean_loss, mean_with_error
from gpt.generate.engine import Request


@dataclass(frozen=True)
class TaskResult:
    metrics: dict[str, float]
    answers: list[tuple[Example, str]]


def evaluate_task(
    assistant: Assistant,
    voice: Voice,
    task: Task,
    entries: Iterable[Entry],
    limit: int | None = None,
) -> TaskResult:
    """Greedy answers to the first `limit` examples. One whose question does not fit scores 0."""
    examples = list(islice((entry.example for entry in entries if not entry.is_blank), limit))
    if not examples:
        raise GraftError("the data has no example with both a prompt and an answer")
    template = voice.manifest.template if voice.manifest else ChatTemplate()
    sampling, context = replace(task.sampling, temperature=0), assistant.engine.context
    fitter = Fitter(template, assistant.tokenizer, context)
    room = context - min(sampling.max_new_tokens, context // 4)
    prompts = {index: fitter.prompt(example, room) for index, example in enumerate(examples)}
    requests = {
        index: Request(template.encode(prompt, assistant.tokenizer)[0], sampling, voice.adapter)
        for index, prompt in prompts.items()
        if prompt
    }
    if not requests:
        raise GraftError(f"no example's question fits the model's {context} tokens")
    generations = dict(zip(requests, assistant.engine.complete(requests.values()), strict=True))
    scores = {
        index: task.score(generation.text.strip(), examples[index].answers)
        | {"stopped": 100.0 * (generation.finish_reason == "stop")}
        for index, generation in generations.items()
    }
    metrics: dict[str, float] = {"examples": len(examples), "too_long": len(examples) - len(scores)}
    for name in next(iter(scores.values())):
        metrics |= mean_with_error(name, [scores.get(i, {}).get(name, 0.0) for i in prompts])
    if rows := [fitted[0] for fitted in map(fitter.row, examples) if fitted]:
        assistant.switchboard.select_for_all(voice.adapter)
        metrics |= mean_loss(assistant.model, rows)
    texts = {index: generation.text.strip() for index, generation in generations.items()}
    return TaskResult(metrics, [(example, texts.get(i, "")) for i, example in enumerate(examples)])
