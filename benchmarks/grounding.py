"""What the `rag` and `tools` adapters learn, beside the untuned base.

`python -m benchmarks.grounding DIR rag|tools EXAMPLES ANSWERS [QA_ADAPTER]`. What is finished in
DIR is not done again.
"""

import gzip
import json
import sys
from itertools import islice
from pathlib import Path
from typing import Any

from adapters.tasks import load_task
from adapters.tuning.examples import ExampleReader
from benchmarks.common import GRAFT, SMOLLM, data, remembered, report, timed
from gpt.storage.run_folder import read_metrics

HIDDEN = ("_stderr", "too_long")


def train(task: str, folder: Path, *keys: str) -> dict[str, Any]:
    timed(GRAFT, "sft", f"--config=lora-{task}", f"run.dir={folder / task}", *keys)
    return {"run": "training", "tokens": read_metrics(folder / task)[-1]["tokens"]}


def score(*options: object) -> dict[str, float]:
    scores = json.loads(timed(GRAFT, "eval", SMOLLM, *options, "--json").output)
    return {name: value for name, value in scores.items() if not name.endswith(HIDDEN)}


def rag_exams(folder: Path, answers: int, qa_adapter: str | None) -> dict[str, list[object]]:
    squad, xquad = data("squad_v2_train.json.gz"), data("xquad_test.json")
    for name, files in {"all": [squad, xquad], "other": [squad]}.items():
        timed(GRAFT, "index", *files, "--out", folder / f"index-{name}")
    asking = ["--task=rag", "--data", xquad, "--adapter", folder / "rag", "--index"]
    exams: dict[str, list[object]] = {
        "rag": [*asking, folder / "index-all", f"--limit={answers}"],
        "rag, answers not in the index": [
            *asking,
            folder / "index-other",
            f"--limit={answers // 4}",
        ],
    }
    if qa_adapter:
        records = (example.record for example in ExampleReader(load_task("qa"), [str(xquad)]))
        blind = folder / "closed-book.json"
        blind.write_text(json.dumps([{**record, "context": "Unknown."} for record in records]))
        asking = ["--task=qa", "--adapter", qa_adapter, f"--limit={answers}", "--data"]
        exams |= {"qa, right passage": [*asking, xquad], "qa, closed book": [*asking, blind]}
    return exams


def tool_exams(folder: Path, answers: int) -> dict[str, list[object]]:
    calls = ["--task=tools", "--data", data("bfcl_simple.jsonl"), "--limit", answers]
    calls += ["--answers", data("bfcl_simple_answers.jsonl")]
    sums = ["--task=tools", "--data", data("gsm8k_test.jsonl"), "--limit", answers // 2]
    adapter = ["--adapter", folder / "tools"]
    return {
        "BFCL, tuned": [*calls, *adapter],
        "BFCL, tuned, made to call": [*calls, *adapter, "--tools=required"],
        "BFCL, untuned, made to call": [*calls, "--tools=required"],
        "GSM8K, calculator": [*sums, *adapter],
        "GSM8K, no calculator": [*sums, *adapter, "--tools=none"],
    }


def tool_examples(folder: Path, count: int) -> Path:
    """Half are chats that offer tools, up to their first result's answer, and half are GSM8K."""
    chats = json.loads(data("glaive_tools_sharegpt.json").read_text())
    records = []
    for chat in chats:
        roles = [turn["from"] for turn in chat["conversations"]]
        if "observation" in roles and len(records) < count // 2:
            records.append(
                chat | {"conversations": chat["conversations"][: roles.index("observation") + 2]}
            )
    with gzip.open(data("gsm8k_train.jsonl.gz"), "rt") as problems:
        records += map(json.loads, islice(problems, count - len(records)))
    (path := folder / "tools.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return path


def main(folder: Path, task: str, examples: int, answers: int, qa_adapter: str | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    source = data("squad_v2_train.json.gz") if task == "rag" else tool_examples(folder, examples)
    keys = [f"data.path={source}", f"data.limit={examples}", "data.split=[0.98,0.02,0]"]
    rows = [remembered(folder / f"{task}-training.json", train, task, folder, *keys)]
    exams = rag_exams(folder, answers, qa_adapter) if task == "rag" else tool_exams(folder, answers)
    for name, options in exams.items():
        saving = ["--out", folder / "answers" / f"{name}.json"]
        rows.append({"run": name} | remembered(folder / f"{name}.json", score, *options, *saving))
    report(task, rows)


if __name__ == "__main__":
    folder, task, examples, answers, *qa = sys.argv[1:]
    main(Path(folder), task, int(examples), int(answers), qa[0] if qa else None)
