"""Scores by lm-evaluation-harness's own model class: `python -m ... MODEL TASK FILE LIMIT`.

Its task definitions load from the hub, so the requests are built here, as they build them. The
perplexity is transformers' own loss, on windows that do not overlap.
"""

import gzip
import json
import math
import statistics
import sys
from itertools import islice
from types import SimpleNamespace

import torch
from lm_eval.models.huggingface import HFLM


def main(model: str, task: str, path: str, limit: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    scorer = HFLM(model, device=device, batch_size=8, dtype="float32")

    def likelihoods(pairs: list[tuple[str, str]]) -> list[tuple[float, bool]]:
        return scorer.loglikelihood(
            [SimpleNamespace(args=pair) for pair in pairs], disable_tqdm=True
        )

    with gzip.open(path, "rt") as file:
        if task == "perplexity":
            ids = torch.tensor(scorer.tokenizer.encode(file.read()), device=device)
        else:
            records = list(map(json.loads, islice(file, int(limit))))
    if task == "perplexity":
        with torch.no_grad():
            losses = [
                torch.nn.functional.cross_entropy(
                    scorer.model(w[None, :-1]).logits[0], w[1:]
                ).item()
                for w in ids.unfold(0, 1025, 1024)[: int(limit)]
            ]
        print(math.exp(statistics.fmean(losses)))
    elif task == "lambada":
        parts = (record["text"].rpartition(" ") for record in records)
        found = likelihoods([(start, f" {word}") for start, _, word in parts])
        print(100 * statistics.fmean(is_greedy for _, is_greedy in found))
    else:
        found = iter(likelihoods([(r["query"], f" {c}") for r in records for c in r["choices"]]))
        scores = ([next(found)[0] / len(choice) for choice in r["choices"]] for r in records)
        right = (s.index(max(s)) == r["gold"] for s, r in zip(scores, records, strict=True))
        print(100 * statistics.fmean(right))


if __name__ == "__main__":
    main(*sys.argv[1:])
