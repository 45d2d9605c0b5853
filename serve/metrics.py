"""What `/metrics` tells Prometheus."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from gpt.generate.engine import Engine
from gpt.generate.request import Generation


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, registry=registry)
        self.requests = counter("graft_requests", "Finished requests", ["adapter", "reason"])
        self.tokens = counter(
            "graft_tokens", "Tokens: prompt, reused or completion", ["adapter", "kind"]
        )
        self.first_token = Histogram(
            "graft_first_token_seconds", "Time to the first token", ["adapter"], registry=registry
        )
        for name, queue in (("running", engine.running), ("waiting", engine.waiting)):
            gauge = Gauge(f"graft_requests_{name}", f"Requests now {name}", registry=registry)
            gauge.set_function(queue.__len__)

    def count(self, adapter: str, generation: Generation) -> None:
        self.requests.labels(adapter, generation.finish_reason).inc()
        self.tokens.labels(adapter, "prompt").inc(len(generation.request.prompt))
        self.tokens.labels(adapter, "reused").inc(generation.reused)
        self.tokens.labels(adapter, "completion").inc(len(generation.tokens))
