"""The default recipes beside TRL, on the same tokens for one epoch; then their held-out scores.

A case is TASK[-full][:TOKENS[:ANSWERS]]. With --dir, what is finished there is not done again.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import (
    GRAFT,
    SMOLLM,
    data,
    native_dtype,
    options,
    remembered,
    report,
    step_seconds,
    timed,
)
from gpt.storage.run_folder import read_metrics

FILES = {
    "qa": ("squad_v2_train.json.gz", "xquad_test.json"),
    "summarization": ("dialogsum_train.jsonl", "dialogsum_test.jsonl"),
    "instruction": ("alpaca_9k.json.gz", "alpaca_gpt4_1k.json"),
    "classification": ("banking77_train.csv.gz", "banking77_test.csv"),
}
UNTUNED_FILES = {  # of which the runs' own validation splits are the only test
    "qa": "xquad_test.json",
    "summarization": "scitldr_train.jsonl.gz",
    "instruction": "chat_messages.json.gz",
    "classification": "banking77_test.csv",
}
SHOWN = ("exact_match", "f1", "rouge_l", "accuracy", "loss", "stopped")


def write_rows(recipe: str, keys: list[str], tokens: int, path: Path) -> dict[str, int]:
    """The examples that make about `tokens` training tokens, for the peer."""
    from adapters.config import SftConfig
    from adapters.tuning.sft import open_tuning
    from gpt.recipes import load_config

    limit = 300
    for _ in range(2):
        asked = load_config(SftConfig, recipe, [*keys, f"data.limit={limit}"])
        config, _, _, dataset = open_tuning(asked)
        found = {"limit": limit, "tokens": dataset.tokens}
        limit = round(limit * tokens / found["tokens"])
    content: dict[str, Any] = {
        name: [
            {"input_ids": r.tokens.tolist(), "completion_mask": r.trained.tolist()} for r in rows
        ]
        for name, rows in (("train", dataset.train), ("validation", dataset.validation))
    }
    content["rate"] = config.optimizer.lr
    content["dtype"] = native_dtype()
    path.write_text(json.dumps(content))
    return found


def train_ours(recipe: str, keys: list[str], run: Path) -> dict[str, float]:
    finished = timed(GRAFT, "sft", "--config", recipe, f"run.dir={run}", *keys)
    rows = read_metrics(run)
    return finished.cost | {
        "loop_seconds": sum(step_seconds(rows)),
        "val_loss": rows[-1]["val_loss"],
    }


def train_trl(rows: Path, method: str, at_once: int, out: Path) -> dict[str, float]:
    finished = timed(
        sys.executable, "-m", "benchmarks.peers.trl_sft", rows, SMOLLM, method, at_once, out
    )
    return finished.cost | json.loads(finished.output.splitlines()[-1])


def score(task: str, answers: int, result: Path | None, is_full: bool) -> dict[str, float]:
    model = [SMOLLM] if result is None else [result] if is_full else [SMOLLM, "--adapter", result]
    evaluation = ["--task", task, "--data", data(FILES[task][1]), "--limit", answers, "--json"]
    scores = json.loads(timed(GRAFT, "eval", *model, *evaluation).output)
    return {name: scores[name] for name in SHOWN if name in scores}


def run_case(
    case: str, folder: Path, at_once: int, *, scoring: bool, untuned: bool
) -> list[dict[str, Any]]:
    name, *sizes = case.split(":")
    tokens, answers = map(int, [*sizes, *("50000", "200")[len(sizes) :]])
    task, is_full = name.removesuffix("-full"), name.endswith("-full")
    recipe, method = f"lora-{task}", "full" if is_full else "lora"
    examples = data(UNTUNED_FILES[task] if untuned else FILES[task][0])
    keys, here = [f"data.path={examples}", f"method={method}", "train.epochs=1"], folder / name
    size = remembered(here / "size.json", write_rows, recipe, keys, tokens, here / "rows.json")
    keys.append(f"data.limit={size['limit']}")
    costs = {
        "Graft": remembered(here / "Graft.json", train_ours, recipe, keys, here / "Graft"),
        "TRL": remembered(
            here / "TRL.json", train_trl, here / "rows.json", method, at_once, here / "TRL"
        ),
    }
    rows = {
        trainer: {
            "tokens": size["tokens"],
            "tokens/s": size["tokens"] / cost["loop_seconds"],
            "speed-up": costs["TRL"]["loop_seconds"] / cost["loop_seconds"],
            "whole, s": cost["seconds"],
            "peak GiB": cost["peak_mib"] / 1024,
            "val loss": cost["val_loss"],
        }
        for trainer, cost in costs.items()
    }
    for trainer in (*costs, *["untuned"] * (not is_full)) if scoring else ():
        result = here / trainer if trainer in costs else None
        scores = remembered(here / f"{trainer}-scores.json", score, task, answers, result, is_full)
        rows[trainer] = rows.get(trainer, {}) | scores
    return [{"case": name, "trainer": trainer} | row for trainer, row in rows.items()]


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("cases", nargs="*", default=[*FILES, "qa-full"])
    parser.add_argument("--dir", type=Path)
    parser.add_argument("--no-scores", action="store_true")
    # On a CPU TRL is fastest with no padding at all; on a GPU, with full batches.
    parser.add_argument("--at-once", type=int, default=8 if shutil.which("nvidia-smi") else 1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, scoring = given.dir or Path(scratch), not (given.no_scores or given.untuned)
        rows = [
            row
            for case in given.cases
            for row in run_case(case, folder, given.at_once, scoring=scoring, untuned=given.untuned)
        ]
    report("fine_tuning", rows, given.untuned)


if __name__ == "__main__":
    main()
