"""`graft eval`: choosing the evaluation by name, and showing its result."""

from adapters.assistant import Assistant
from adapters.evaluation import TaskResult, evaluate_task
from adapters.examples import read_entries
from adapters.tasks import load_task
from gpt.evaluation import perplexity

SHOWN_ANSWERS = 3


def score(
    model: str, adapter: str | None, task_name: str, data: str, limit: int | None, dtype: str
) -> TaskResult:
    task = None if task_name == "perplexity" else load_task(task_name)
    assistant = Assistant(model, dtype)
    voice = assistant.load_voice(adapter)
    if task:
        return evaluate_task(assistant, voice, task, read_entries(task, [data]), limit)
    assistant.switchboard.select_for_all(voice.adapter)
    return TaskResult(perplexity(assistant.model, assistant.tokenizer, data, limit), [])


def report(result: TaskResult) -> str:
    lines = []
    for name, value in result.metrics.items():
        if isinstance(value, int):
            lines.append(f"{name:14} {value:,}")
        elif not name.endswith("_stderr"):
            error = result.metrics.get(f"{name}_stderr")
            lines.append(f"{name:14} {value:.2f}" + ("" if error is None else f" ± {error:.2f}"))
    for example, answer in result.answers[:SHOWN_ANSWERS]:
        lines += [
            f"\nprompt     {example.prompt[-1].content[-200:]!r}",
            f"answer     {answer!r}",
            f"reference  {example.answers[0]!r}",
        ]
    return "\n".join(lines)
