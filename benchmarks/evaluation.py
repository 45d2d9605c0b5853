"""`graft eval` on GPT-2 beside lm-evaluation-harness and transformers, as whole processes.

The arguments are the numbers of LAMBADA items, HellaSwag items and WikiText-2 windows.
"""

import json
import sys

from benchmarks.common import GRAFT, data, report, timed

TASKS = {
    "lambada": ("lambada_test.jsonl.gz", "accuracy"),
    "hellaswag": ("hellaswag_val.jsonl.gz", "accuracy"),
    "perplexity": ("wikitext2_test.txt.gz", "perplexity"),
}


def main(limits: list[str]) -> None:
    rows = []
    for (task, (name, metric)), limit in zip(TASKS.items(), limits, strict=True):
        exam = ["--task", task, "--data", data(name), "--limit", limit, "--dtype=float32", "--json"]
        ours = timed(GRAFT, "eval", "openai-community/gpt2", *exam)
        theirs = timed(sys.executable, "-m", "benchmarks.peers.harness", task, data(name), limit)
        rows.append(
            {
                "task": f"{task}, first {limit}",
                "Graft": json.loads(ours.output)[metric],
                "peer": float(theirs.output.split()[-1]),
                "Graft, s": ours.seconds,
                "peer, s": theirs.seconds,
                "speed-up": theirs.seconds / ours.seconds,
            }
        )
        print(rows[-1], flush=True)
    report("evaluation", rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["500", "500", "20"])
