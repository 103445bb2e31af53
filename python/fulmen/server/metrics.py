"""What /metrics reports."""

from collections.abc import Iterator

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
            ("kv_cache_pages_in_use", "Pages that completions hold", stats.pages_in_use),
            ("kv_cache_usage_ratio", "The share of pages in use", stats.pages_in_use / pages),
        ):
            yield GaugeMetricFamily(f"fulmen_{name}", about, value)
        for name, about, value in (
            ("prompt_tokens", "Tokens in prompts", stats.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens that the cache served", stats.cached_tokens),
            ("generation_tokens", "Tokens generated", stats.generated_tokens),
            ("num_preemptions", "Times that a completion gave up its pages", stats.preemptions),
            ("engine_steps", "Runs of the model", stats.steps),
        ):
            yield CounterMetricFamily(f"fulmen_{name}", about, value)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(f"fulmen_{name}_seconds", about, buckets=_BUCKETS, registry=registry)

        self.first_token = seconds("time_to_first_token", "From arrival to the first token")
        self.inter_token = seconds("inter_token_latency", "Between a completion's tokens")
        self.latency = seconds("e2e_request_latency", "From arrival to the last token")
        self.finished = Counter(
            "fulmen_completions", "Completions that ended", ["finish_reason"], registry=registry
        )
        self.responses = Counter(
            "fulmen_http_responses", "HTTP responses", ["route", "status"], registry=registry
        )
        self.open_requests = Gauge(
            "fulmen_http_requests_open", "Requests that count against the limit", registry=registry
        )

    def watch(self, llm: LLM) -> None:
        self.registry.register(_EngineCollector(llm))
