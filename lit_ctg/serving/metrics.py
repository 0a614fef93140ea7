"""What the server has done, for Prometheus."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        own: dict[str, Any] = {"namespace": "lit_ctg", "registry": registry}
        self.under_way = Gauge("requests_under_way", "Requests that are waiting or running.", **own)
        self.requests = Counter("requests", "Requests that have ended.", ["model", "outcome"], **own)
        self.tokens = Counter("tokens", "Tokens of the texts that have finished.", ["model", "kind"], **own)
        self.first_token = Histogram(
            "first_token_seconds", "From a request's arrival to its first text.", ["model"], buckets=SECONDS, **own
        )
        self.seconds = Histogram(
            "request_seconds", "From a request's arrival to its end.", ["model"], buckets=SECONDS, **own
        )
