"""`mmexport serve`: the HTTP routes and their Prometheus metrics."""

import asyncio
import time
from collections.abc import Collection

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mmexport.runtime.errors import CancelledError, MMExportError, UnknownModelError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.serving.openai.audio import transcribe
from mmexport.runtime.serving.openai.chat import complete
from mmexport.runtime.serving.openai.completions import complete_text
from mmexport.runtime.serving.openai.http import Guards, json_response, refuse
from mmexport.runtime.serving.openai.origins import Origins
from mmexport.runtime.serving.openai.responses import respond
from mmexport.runtime.serving.service import (
    BUCKETS,
    COUNTERS,
    GAUGES,
    HISTOGRAMS,
    OUTCOMES,
    REQUESTS,
    Service,
)


class PrometheusMetrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Counter(*REQUESTS, ["outcome"], "mmexport", registry=registry)
        for outcome in OUTCOMES:
            self._requests.labels(outcome)
        self._counters = {
            name: prometheus.Counter(name, text, (), "mmexport", registry=registry)
            for name, text in COUNTERS.items()
        }
        self.gauges = {
            name: prometheus.Gauge(name, text, (), "mmexport", registry=registry)
            for name, text in GAUGES.items()
        }
        self._histograms = {
            name: prometheus.Histogram(
                name, text, (), "mmexport", registry=registry, buckets=BUCKETS
            )
            for name, text in HISTOGRAMS.items()
        }

    def count_request(self, outcome: str) -> None:
        self._requests.labels(outcome).inc()

    def add(self, counter: str, amount: int) -> None:
        self._counters[counter].inc(amount)

    def observe(self, histogram: str, seconds: float) -> None:
        self._histograms[histogram].observe(seconds)


def create_app(
    model: Executor, name: str, api_key: str | None, max_body: int, origins: Collection[str] = ()
) -> FastAPI:
    service = Service(model, measured := PrometheusMetrics(), name)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "mmexport"}
    card["max_model_len"] = model.manifest.limits.max_context
    cards = {name: card} | {
        each: card | {"id": each, "parent": name} for each in model.adapters.names
    }
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guards, api_key=api_key, max_body=max_body)
    # Added last, so it runs first: a preflight has no key, and a page must be able to read a 401.
    app.add_middleware(Origins, allowed=origins, has_key=api_key is not None)
    for kind in (HTTPException, MMExportError, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_exception_handler(ClientDisconnect, _gone)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(service, request)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete_text(service, request)

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await respond(service, request)

    @app.post("/v1/audio/transcriptions")
    async def transcriptions(request: Request) -> Response:
        return await transcribe(service, False, request)

    @app.post("/v1/audio/translations")
    async def translations(request: Request) -> Response:
        return await transcribe(service, True, request)

    @app.head("/v1/models")
    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    @app.head("/v1/models/{wanted:path}")
    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted not in cards:
            raise UnknownModelError(f"the only models here are {', '.join(cards)}")
        return json_response(cards[wanted])

    @app.head("/health")
    @app.get("/health")
    async def health() -> Response:
        try:
            await asyncio.to_thread(model.check_devices)
        except MMExportError as error:
            return json_response({"status": "failed", "message": f"{error}: restart"}, 503)
        return json_response({"status": "ok"})

    @app.head("/metrics")
    @app.get("/metrics")
    async def report() -> Response:
        for gauge, value in service.gauges().items():
            measured.gauges[gauge].set(value)
        text = prometheus.generate_latest(measured.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    return app


async def _gone(request: Request, _: Exception) -> Response:
    return await refuse(request, CancelledError())
