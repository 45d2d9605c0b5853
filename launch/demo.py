"""`graft demo`: the pipeline of that name, and what its scores come to."""

import json

from launch.pipeline import Pipeline

METRICS = {"instruction": "rouge_l", "summarization": "rouge_l", "qa": "exact_match"}
NEXT = """
This model is a toy. For real work, graft an adapter onto a model that knows English:
  graft sft --config lora-instruction
or see what pretraining your own takes:
  graft plan --config 3080ti-164m --card 3080ti"""


def run_demo(pipeline: Pipeline, *, serve: bool) -> None:
    pipeline.work()
    print(f"\n{'held-out score':28}{'before':>8}{'after':>8}")
    for name, metric in METRICS.items():
        results = json.loads((pipeline.folder / "scores" / f"{name}-scores.json").read_bytes())
        before, after = (result["metrics"][metric] for result in results.values())
        print(f"{f'{name} ({metric})':28}{before:8.1f}{after:8.1f}")
    print(f"\nCurves and samples are in {pipeline.report()}\n{NEXT}", flush=True)
    if serve:
        pipeline.serve()
