"""`graft eval` beside lm-evaluation-harness and transformers, as whole processes.

The arguments are the numbers of LAMBADA items, HellaSwag items and WikiText-2 windows. The
model is GPT-2 or, with --untuned, SmolLM2-135M.
"""

import json
import sys

from benchmarks.common import GRAFT, SMOLLM, data, options, report, timed

TASKS = {
    "lambada": ("lambada_test.jsonl.gz", "accuracy"),
    "hellaswag": ("hellaswag_val.jsonl.gz", "accuracy"),
    "perplexity": ("wikitext2_test.txt.gz", "perplexity"),
}


def main(limits: list[str], untuned: bool) -> None:
    model, rows = SMOLLM if untuned else "openai-community/gpt2", []
    for (task, (name, metric)), limit in zip(TASKS.items(), limits, strict=True):
        evaluation = [
            "--task",
            task,
            "--data",
            data(name),
            "--limit",
            limit,
            "--dtype=float32",
            "--json",
        ]
        evaluation += ["--window=1024"] * (task == "perplexity")
        ours = timed(GRAFT, "eval", model, *evaluation)
        theirs = timed(
            sys.executable, "-m", "benchmarks.peers.harness", model, task, data(name), limit
        )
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
    report("evaluation", rows, untuned)


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("limits", nargs="*", default=["500", "500", "20"])
    main(**vars(parser.parse_args()))
