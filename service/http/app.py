"""The routes."""

import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field

from model.encoding.settings import LimitSettings
from service.http.admission import Admission
from service.http.auth import Tokens
from service.http.cache import Cache
from service.http.metrics import REQUESTS, SECONDS, server_registry
from service.http.model_info import ModelInfo
from service.http.query import query_schema, read_body
from service.http.reference.routes import add_reference
from service.http.refusal import Refusal, documented
from service.http.reloader import Reloader
from service.http.served import Served
from service.http.settings import ServeSettings
from service.http.status_page.routes import page_routes

_NO_MODEL = "no model is loaded yet; the server takes up the first snapshot that is published in its store"


class Prediction(BaseModel):
    ctr: list[float] = Field(description="The probability of a click for each candidate, in order.")
    version: int = Field(description="The snapshot that gave all of them.")


class Health(BaseModel):
    status: Literal["ok"]


def build_app(settings: ServeSettings, limits: LimitSettings, cache: Cache, reloader: Reloader) -> FastAPI:
    app = FastAPI(title="onnstream", version=version("onnstream"), summary="Click-through rates", openapi_url=None)
    tokens, admission = Tokens(settings.tokens), Admission(settings.queue_ms)
    registry = server_registry(cache, reloader.model_info)
    guarded = {"security": tokens.security}
    request_body = {"required": True, "content": {"application/json": {"schema": query_schema(limits)}}}

    async def admit(request: Request, work: Callable[[Served, bytes], bytes]) -> bytes:
        """Does the work on the request's body, in its turn, with the model in service."""
        tokens.check(request)
        body = await read_body(request, limits)
        if not (served := reloader.served):
            raise Refusal(503, _NO_MODEL)
        return await admission.run(partial(work, served), body)

    # It takes the raw request and returns bytes: FastAPI's validation would cost more than the scoring.
    @app.post(
        "/predict",
        response_model=Prediction,
        responses=documented(400, 401, 413, 422, 429, 503),
        openapi_extra=guarded | {"requestBody": request_body},
    )
    async def predict(request: Request) -> Response:
        """Scores each candidate in its context."""
        started, status = time.perf_counter(), 500
        try:
            answer, status = await admit(request, Served.answer), 200
        except Refusal as refusal:
            status = refusal.status_code
            raise
        finally:
            REQUESTS[status].inc()
        SECONDS.observe(time.perf_counter() - started)
        return Response(answer, media_type="application/json")

    @app.get("/model", responses=documented(401, 503), openapi_extra=guarded)
    async def model(request: Request) -> ModelInfo:
        """The model in service."""
        tokens.check(request)
        if not (info := reloader.model_info()):
            raise Refusal(503, _NO_MODEL)
        return info

    @app.get("/healthz")
    async def healthz() -> Health:
        """200 while the process answers, with or without a model."""
        return Health(status="ok")

    @app.get("/readyz", responses=documented(503))
    async def readyz() -> Health:
        """200 once a model is loaded and warm."""
        if not reloader.served:
            raise Refusal(503, _NO_MODEL)
        return Health(status="ok")

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """Prometheus metrics, added up over all workers."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    app.include_router(page_routes(cache, reloader, tokens, admit))
    add_reference(app, reloader, tokens)
    return app
