"""`graft demo`: the whole of Graft at toy size."""

import json
from collections.abc import Iterable
from pathlib import Path

from adapters.assistant import Assistant
from adapters.config import SftConfig
from adapters.evaluation import evaluate_task
from adapters.examples import read_entries
from adapters.sft import TEST_FILE, fine_tune
from adapters.tasks import load_task
from gpt.config import PretrainConfig
from gpt.files import write_text
from gpt.train.pretrain import pretrain
from launch.recipes import load_config
from launch.toy_data import python_documents, toy_records

METRICS = {"instruction": "rouge_l", "summarization": "rouge_l", "qa": "exact_match"}
STEPS = {"instruction": 200, "summarization": 250, "qa": 600}
RECORDS, SCORED = 3000, 48
NOTE = (
    "A toy: a tiny character model that knows three made-up tasks and nothing else. Try "
    "instruction with 'What is the opposite of hot?', summarization with 'Ada: Hello. I want tea.' "
    "or qa with 'Ben lives in Oslo, has a cat and drinks milk.' and 'Which pet?'"
)
NEXT = """
This model is a toy. For real work, graft an adapter onto a model that knows English:
  graft sft --config lora-instruction
or see what pretraining your own takes:
  graft plan --config 3080ti-164m --card 3080ti"""


def _write_records(path: Path, records: Iterable[dict[str, str]]) -> Path:
    text = "".join(json.dumps(record) + "\n" for record in records)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:  # an untouched file is not tokenized again
        write_text(path, text)
    return path


def train_demo(folder: Path, overrides: Iterable[str] = ()) -> dict[str, tuple[float, float]]:
    """Train what is not trained yet. Returns each task's held-out score before and after."""
    base, overrides = folder / "base", list(overrides)
    documents = ({"text": text} for text in python_documents())
    corpus = _write_records(folder / "data" / "python.jsonl", documents)
    print("\nPretraining a toy model on Python's own documentation")
    pretrain(
        load_config(
            PretrainConfig, "demo-base", [f"run.dir={base}", f"data.path={corpus}", *overrides]
        )
    )
    assistant, scores = Assistant(base), {}
    for name, metric in METRICS.items():
        print(f"\nGrafting the {name} adapter")
        run, task = folder / "adapters" / name, load_task(name)
        data = _write_records(folder / "data" / f"{name}.jsonl", toy_records(name, RECORDS))
        keys = [f"task={name}", f"run.dir={run}", f"data.path={data}", f"model.base={base}"]
        keys.append(f"train.max_steps={STEPS[name]}")
        fine_tune(load_config(SftConfig, "demo-adapter", keys + overrides))
        held_out = list(read_entries(task, [str(run / TEST_FILE)]))
        before, after = (
            evaluate_task(assistant, assistant.load_voice(adapter), task, held_out, SCORED).metrics[
                metric
            ]
            for adapter in (None, run)
        )
        scores[name] = before, after
    return scores


def run_demo(folder: Path, port: int | None) -> None:
    scores = train_demo(folder)
    print(f"\n{'held-out score':28}{'before':>8}{'after':>8}")
    for name, (before, after) in scores.items():
        print(f"{f'{name} ({METRICS[name]})':28}{before:8.1f}{after:8.1f}")
    print(NEXT, flush=True)
    if port is not None:
        from serve.server import serve

        serve(str(folder / "base"), folder / "adapters", "127.0.0.1", port, note=NOTE, browse=True)
