"""Prometheus metrics."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fastlook._server.admission import Admission

if TYPE_CHECKING:
    from fastlook import Model, Timings

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKENS_PER_SECOND = (1, 5, 10, 25, 50, 100, 150, 200, 300, 400, 600, 800, 1200, 2000)

# Metric name: the field of `Stats`, and its help.
_GAUGES = {
    "engine_healthy": ("healthy", "1 while the engine runs"),
    "requests_running": ("running", "Answers being generated"),
    "requests_waiting": ("waiting", "Answers waiting for room in the batch"),
    "kv_cache_tokens": ("cache_tokens", "Tokens that the KV cache holds at its present size"),
    "kv_cache_tokens_in_use": ("cache_tokens_in_use", "KV cache tokens held by running answers"),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens received"),
    "cached_tokens": ("cached_tokens", "Prompt tokens that came from the prefix cache"),
    "generated_tokens": ("generated_tokens", "Tokens generated"),
    "drafted_tokens": ("drafted_tokens", "Tokens that a draft proposed"),
    "accepted_tokens": ("accepted_tokens", "Drafted tokens that were kept"),
    "image_cache_hits": ("image_cache_hits", "Images whose features were cached"),
    "image_cache_misses": ("image_cache_misses", "Images that ran through the vision tower"),
    "preemptions": ("preemptions", "Answers paused because the KV cache was full"),
}


class _EngineCollector(Collector):
    def __init__(self, model: "Model") -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        stats = self._model.stats()
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, meaning) in table.items():
                yield family(f"fastlook_{name}", meaning, value=float(getattr(stats, field)))


class Metrics:
    """One server's metrics, in a registry of their own."""

    def __init__(self, model: "Model", admission: Admission) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(model))
        ProcessCollector(registry=registry)
        Gauge("fastlook_queue_length", "Places taken in the queue", registry=registry).set_function(
            lambda: admission.places
        )
        Gauge("fastlook_queue_bytes", "Bytes of bodies and decoded pictures", registry=registry).set_function(
            lambda: admission.bodies.used + admission.pixels.used
        )
        self._requests = Counter(
            "fastlook_requests", "Completion requests by outcome", ["route", "status"], registry=registry
        )
        self._first_token = Histogram(
            "fastlook_first_token_seconds", "Time to the first token", buckets=_SECONDS, registry=registry
        )
        self._rate = Histogram(
            "fastlook_decode_tokens_per_second",
            "Token rate of an answer after its first token",
            buckets=_TOKENS_PER_SECOND,
            registry=registry,
        )

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, str(status)).inc()

    def observe_answer(self, timings: "Timings", waited_s: float) -> None:
        self._first_token.observe(waited_s + timings.ttft_ms / 1000)
        if timings.decode_tok_s:
            self._rate.observe(timings.decode_tok_s)
