"""What /metrics reports."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fulmen.llm import LLM

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 3, 5, 7.5)]
_BUCKETS = [round(seconds, 6) for seconds in _SECONDS]


class _EngineCollector(Collector):
    """Asks the engine at each scrape, so that steps pay nothing for it."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[Metric]:
        stats, pages = self._llm.stats(), self._llm.info.pages
        for name, about, value in (
            ("num_requests_running", "Completions that hold pages", stats.running),
            ("num_requests_waiting", "Completions in the queue", stats.waiting),
            ("kv_cache_pages", "Pages in the cache", pages),
            ("kv_cache_page_tokens", "Tokens in a page", self._llm.block_size),
            ("kv_cache_pages_in_use", "Pages that completions hold", stats.pages_in_use),
            ("kv_cache_usage_ratio", "The share of pages in use", stats.pages_in_use / pages),
        ):
            yield GaugeMetricFamily(f"fulmen_{name}", about, value)
        for name, about, value in (
            ("prompt_tokens", "Tokens in prompts", stats.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens that the cache served", stats.cached_tokens),
            ("generation_tokens", "Tokens generated", stats.generated_tokens),
            ("spec_decode_num_draft_tokens", "Drafts verified", stats.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Drafts accepted", stats.accepted_tokens),
            ("num_preemptions", "Times that a completion gave up its pages", stats.preemptions),
            ("engine_steps", "Runs of the model", stats.steps),
        ):
            yield CounterMetricFamily(f"fulmen_{name}", about, value)


class Metrics(Collector):
    def __init__(self, model_name: str, open_requests: Callable[[], int]) -> None:
        self._label = {"model_name": model_name}
        self._own = CollectorRegistry()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def new(kind: Any, name: str, about: str, *labels: str, **options: object) -> Any:
            return kind(f"fulmen_{name}", about, labels, registry=self._own, **options)

        def seconds(name: str, about: str) -> Any:
            return new(Histogram, f"{name}_seconds", about, buckets=_BUCKETS)

        self.queue_time = seconds("request_queue_time", "In the queue, before the first step")
        self.first_token = seconds("time_to_first_token", "From arrival to the first token")
        self.inter_token = seconds("inter_token_latency", "Between a completion's tokens")
        self.latency = seconds("e2e_request_latency", "From arrival to the last token")
        self.finished = new(Counter, "completions", "Completions that ended", "finish_reason")
        self.responses = new(Counter, "http_responses", "HTTP responses", "route", "status")
        about = "Requests that count against the limit"
        new(Gauge, "http_requests_open", about).set_function(open_requests)

    def watch(self, llm: LLM) -> None:
        self._own.register(_EngineCollector(llm))

    def collect(self) -> Iterator[Metric]:
        for metric in self._own.collect():
            metric.samples = [s._replace(labels=s.labels | self._label) for s in metric.samples]
            yield metric
