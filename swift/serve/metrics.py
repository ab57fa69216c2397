"""Serves `/metrics` in Prometheus' format."""

from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from swift.llm.infer.supervision.pool import EnginePool


class ServerMetrics:
    def __init__(self, pool: EnginePool) -> None:
        self._registry = registry = CollectorRegistry()
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        histogram = partial(Histogram, registry=registry)
        self._requests = counter("swift_requests", "Requests, by status; 499 if the client left.", ["status"])
        self._tokens = counter("swift_tokens", "Tokens of finished requests.", ["kind"])
        buckets = [0.1 * 2**power for power in range(14)]
        self._seconds = histogram("swift_request_seconds", "Time to the reply's end.", buckets=buckets)
        gauge("swift_answers_waiting", "Answers that wait for an engine.").set_function(lambda: pool.waiting)
        readings = {
            "swift_answers_running": ("Answers in an engine.", lambda replica: len(replica.attempts)),
            "swift_engine_ready": ("1 while it answers.", lambda replica: replica.ready),
            "swift_engine_restarts": ("Times that it was started again.", lambda replica: replica.restarts),
        }
        for name, (about, read) in readings.items():
            by_replica = gauge(name, about, ["replica"])
            for replica in pool.replicas:
                by_replica.labels(replica.number).set_function(partial(read, replica))

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._seconds.observe(seconds)

    def count_tokens(self, prompt: int, completion: int) -> None:
        self._tokens.labels("prompt").inc(prompt)
        self._tokens.labels("completion").inc(completion)

    async def show(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
