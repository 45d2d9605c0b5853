"""The whole of Graft on real data: pretrain on two ranks, graft three adapters, and score them.

The argument is a folder for the runs, which `graft serve` can then serve.
"""

import json
import sys
from pathlib import Path

from benchmarks.common import GRAFT, data, report, timed
from gpt.storage.run_folder import read_metrics

TASKS = {  # training file, steps, test file, metric
    "instruction": ("alpaca_9k.json.gz", 80, None, "rouge_l"),
    "summarization": ("dialogsum_train.jsonl", 100, "dialogsum_test.jsonl", "rouge_l"),
    "qa": ("squad_v2_train.json.gz", 150, "xquad_test.json", "f1"),
}


def main(folder: Path) -> None:
    base, torchrun = folder / "base", Path(GRAFT).with_name("torchrun")
    keys = [f"run.dir={base}", f"data.path={data('wikipedia')}", "model.context=256"]
    launch = [
        torchrun,
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "launch.pretrain",
    ]
    seconds = timed(*launch, "--config=small-cpu", *keys).seconds
    last = read_metrics(base)[-1]
    rows = [
        {"run": "base", "tokens": last["tokens"], "seconds": seconds, "val loss": last["val_loss"]}
    ]
    for task, (train, steps, test, metric) in TASKS.items():
        run = folder / "adapters" / task
        keys = [
            f"run.dir={run}",
            f"model.base={base}",
            f"data.path={data(train)}",
            f"train.max_steps={steps}",
        ]
        seconds = timed(
            GRAFT, "sft", f"--config=lora-{task}", *keys, "train.eval_tokens=16384"
        ).seconds
        last, scores = read_metrics(run)[-1], []
        scoring = [
            GRAFT,
            "eval",
            base,
            "--task",
            task,
            "--data",
            data(test) if test else run / "test.jsonl",
        ]
        for adapter in ([], ["--adapter", run]):
            scores.append(json.loads(timed(*scoring, *adapter, "--limit=48", "--json").output))
        rows.append(
            {
                "run": task,
                "tokens": last["tokens"],
                "seconds": seconds,
                "val loss": last["val_loss"],
            }
        )
        for label, name in (("test loss", "loss"), ("score", metric), ("stopped", "stopped")):
            rows[-1][label] = " -> ".join(f"{found[name]:.2f}" for found in scores)
    report("end_to_end", rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
