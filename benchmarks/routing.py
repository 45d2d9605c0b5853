"""The router's accuracy and speed, on its own sources and on others, in words it has not seen."""

import json
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from adapters.answering.routing import Profile, Router
from adapters.tasks import Example, load_task
from adapters.tuning.examples import ExampleReader, split_by_group
from benchmarks.common import data, report

SOURCES = {  # fitted on the first, tried on the second
    "instruction": ("alpaca_9k.json.gz", "chat_messages.json.gz"),
    "summarization": ("dialogsum_train.jsonl", "scitldr_dev.jsonl.gz"),
    "qa": ("squad_v2_train.json.gz", "xquad_test.json"),
}
# Model-written. The blind ones had no part in the design; keep it so.
PHRASINGS = json.loads(Path(__file__).with_name("phrasings.json").read_bytes())


def examples_of(task: str, name: str) -> list[Example]:
    return [e for e in ExampleReader(load_task(task), [str(data(name))]) if not e.is_blank]


def typed(task: str, examples: Sequence[Example], phrasings: Sequence[str]) -> list[str]:
    chance = random.Random(1)
    texts = [next(text for role, text in e.prompt if role == "user") for e in examples[:500]]
    if not phrasings:
        return texts
    return [chance.choice(phrasings).format_map(load_task(task).parse(text)) for text in texts]


def fit_router() -> tuple[Router, dict[str, dict[str, list[str]]]]:
    profiles, prompts = {}, {"held out": {}, "other sources and phrasings": {}, "written blind": {}}
    for task, (own, other) in SOURCES.items():
        examples = examples_of(task, own)
        train, *held = split_by_group(examples, [e.group for e in examples], (0.7, 0.1, 0.2), 0)
        profiles[task] = task, Profile.of(load_task(task), train)
        prompts["held out"][task] = typed(task, held[0] + held[1], load_task(task).phrasings)
        others = typed(task, examples_of(task, other), PHRASINGS["guided the design"][task])
        prompts["other sources and phrasings"][task] = others
        later = examples_of(task, "alpaca_gpt4_1k.json" if task == "instruction" else other)[::-1]
        prompts["written blind"][task] = typed(task, later, PHRASINGS["written blind"][task])
    return Router(profiles, "instruction"), prompts


def accuracies(
    router: Router, prompts: dict[str, dict[str, list[str]]]
) -> dict[str, dict[str, float]]:
    results = {}
    for kind, by_task in prompts.items():
        shares = {
            task: 100 * statistics.fmean(router.route(text).name == task for text in texts)
            for task, texts in by_task.items()
        }
        results[kind] = shares | {"all": statistics.fmean(shares.values())}
    return results


def main() -> None:
    router, prompts = fit_router()
    results, rows = accuracies(router, prompts), []
    for kind, by_task in prompts.items():
        seconds = []
        for text in (text for texts in by_task.values() for text in texts):
            started = time.perf_counter()
            router.route(text)
            seconds.append(time.perf_counter() - started)
        times = {"median ms": 1000 * statistics.median(seconds), "slowest ms": 1000 * max(seconds)}
        rows.append({"prompts": kind} | results[kind] | times)
    report("routing", rows)


if __name__ == "__main__":
    main()
