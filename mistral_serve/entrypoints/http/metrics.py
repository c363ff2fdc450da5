"""Prometheus metrics. Where vLLM has the same one, only the prefix differs, so its dashboards are easy to adapt."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mistral_serve.entrypoints.http.keys import Owner
from mistral_serve.generation import Generation
from mistral_serve.llm import LLM
from mistral_serve.schemas import Reply

PREFIX = "mistral_serve:"
SECONDS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        # The last two have the same counters, without and with the owners' names.
        self._common, self._totals, self._by_owner = CollectorRegistry(), CollectorRegistry(), CollectorRegistry()
        self._common.register(self)
        ProcessCollector(registry=self._common)

        def metric(kind: type, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            family = kind(PREFIX + name, meaning, ["model_name", *labels], registry=self._common, **options)
            return family if labels else family.labels(llm.model_name)

        def owned(name: str, meaning: str) -> Callable[[Owner | None, int], None]:
            total = Counter(PREFIX + name, meaning, ["model_name"], registry=self._totals).labels(llm.model_name)
            by_owner = Counter(PREFIX + name, meaning, ["model_name", "owner"], registry=self._by_owner)

            def add(owner: Owner | None, count: int) -> None:
                total.inc(count)
                if owner:
                    by_owner.labels(llm.model_name, owner.name).inc(count)

            return add

        self._requests = metric(Counter, "http_requests_total", "Requests to any route; 499 is a hang-up.", "status")
        self._endings = metric(Counter, "request_success_total", "Answers that ended, by reason.", "finished_reason")
        self._add_rejections = owned("admission_rejections_total", "Requests refused with 429.")
        self._add_prompt_tokens = owned("prompt_tokens_total", "Prompt tokens, the cached ones too.")
        self._add_sought_tokens = owned("prefix_cache_queries_total", "Prompt tokens sought in the prefix cache.")
        self._add_cached_tokens = owned("prefix_cache_hits_total", "Prompt tokens found in the prefix cache.")
        self._add_generated_tokens = owned("generation_tokens_total", "Tokens generated.")
        self._queue_time = metric(Histogram, "request_queue_time_seconds", "Wait for a batch.", buckets=SECONDS)
        self._first_token = metric(Histogram, "time_to_first_token_seconds", "Fetching included.", buckets=SECONDS)
        self._next_token = metric(Histogram, "inter_token_latency_seconds", "Gap between tokens.", buckets=SECONDS)
        self._latency = metric(Histogram, "e2e_request_latency_seconds", "Time to the last token.", buckets=SECONDS)
        self._prompt_length = metric(Histogram, "request_prompt_tokens", "Tokens in a prompt.", buckets=TOKENS)
        self._reply_length = metric(Histogram, "request_generation_tokens", "Tokens in an answer.", buckets=TOKENS)

    def exposition(self, by_owner: bool) -> bytes:
        return generate_latest(self._common) + generate_latest(self._by_owner if by_owner else self._totals)

    def count_request(self, status: int, owner: Owner | None) -> None:
        self._requests.labels(self._llm.model_name, status).inc()
        if status == 429:
            self._add_rejections(owner, 1)

    def count_token(self, generation: Generation, position: int, began: float, owner: Owner | None) -> None:
        timings = generation.timings
        self._add_generated_tokens(owner, 1)
        if position:
            self._next_token.observe(timings.tokens[position] - timings.tokens[position - 1])
            return
        assert timings.started is not None
        self._first_token.observe(timings.tokens[0] - began)
        self._queue_time.observe(timings.started - timings.queued)
        self._add_prompt_tokens(owner, generation.prompt_tokens)
        if self._llm.settings.prefix_cache:
            self._add_sought_tokens(owner, generation.prompt_tokens)
            self._add_cached_tokens(owner, generation.cached_tokens)

    def count_reply(self, reply: Reply, began: float) -> None:
        self._latency.observe(time.monotonic() - began)
        self._prompt_length.observe(len(reply.prompt_token_ids))
        self._reply_length.observe(len(reply.token_ids))

    def count_ending(self, reason: str) -> None:
        self._endings.labels(self._llm.model_name, reason).inc()

    def collect(self) -> Iterator[Metric]:
        """The engine's state, which the registry asks for at each scrape."""
        stats = self._llm.stats()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Answers in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Answers in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "Share of the KV cache in use.", stats.blocks_used / stats.blocks_total),
            (gauge, "cuda_graphs", "CUDA graphs that decode steps replay; 0 if there are none.", stats.cuda_graphs),
            (counter, "num_preemptions_total", "Answers sent back to the queue by a full cache.", stats.preemptions),
        ):
            family = kind(PREFIX + name, meaning, labels=["model_name"])
            family.add_metric([self._llm.model_name], value)
            yield family
        kernels = gauge(
            PREFIX + "kernel_info", "What serves each operation.", labels=["model_name", "operation", "kernel"]
        )
        for operation, kernel in stats.kernels.items():
            kernels.add_metric([self._llm.model_name, operation, kernel], 1)
        yield kernels
