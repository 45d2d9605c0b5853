"""Indexing all of the Wikipedia sample and searching it; recall on SQuAD's and XQuAD's passages."""

import statistics
import tempfile
import time
from pathlib import Path

from adapters.retrieval.store import open_index
from adapters.tasks import load_task
from adapters.tuning.examples import ExampleReader
from benchmarks.common import GRAFT, data, report, timed


def main(folder: Path) -> None:
    questions = [data("squad_v2_train.json.gz"), data("xquad_test.json")]
    examples = list(ExampleReader(load_task("qa"), [str(questions[1])]))
    rows = []
    for name, sources in (("SQuAD and XQuAD", questions), ("Wikipedia", [data("wikipedia")])):
        building = timed(GRAFT, "index", *sources, "--out", folder / name)
        index, seconds, ranks = open_index(folder / name), [], []
        for example in examples:
            started = time.perf_counter()
            found = index.search(example.record["question"], 5)
            seconds.append(time.perf_counter() - started)
            ranks.append([*(one.text in example.passage for one in found), *[False] * 5])
        row = {"index": name, "passages": len(index.table)} | building.cost
        row |= {
            "median query, ms": 1000 * statistics.median(seconds),
            "slowest": 1000 * max(seconds),
        }
        for count in (1, 5) if sources is questions else ():
            row[f"recall at {count}"] = 100 * statistics.fmean(any(r[:count]) for r in ranks)
        rows.append(row)
    report("retrieval", rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
