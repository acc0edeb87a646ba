"""The routes."""

import time
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.serving.envelopes import BadQuery
from onnstream.service.http.admission import Admission, Job
from onnstream.service.http.answers import BatchOfChoices, Choice, Prediction, Predictions
from onnstream.service.http.auth import TokenCheck, require_token
from onnstream.service.http.bodies import read_body, refuse_query_string
from onnstream.service.http.explaining import Allowance, Explanations, explain_request
from onnstream.service.http.field_counts import write_counts
from onnstream.service.http.lineup import Lineup
from onnstream.service.http.metrics import REQUESTS, server_registry
from onnstream.service.http.model_counts import write_model_counts
from onnstream.service.http.model_info import ModelInfo
from onnstream.service.http.reference.routes import REFERENCE_SHELL, add_reference
from onnstream.service.http.refusal import Refusal, documented
from onnstream.service.http.settings import ServeSettings
from onnstream.service.http.shortcut import Shortcut
from onnstream.service.http.status_page.routes import PAGE_SHELL, page_routes
from onnstream.service.tokens import Tokens
from onnstream.stream.following.cache import Cache


class Health(BaseModel):
    status: Literal["ok"]


def build_app(
    settings: ServeSettings,
    limits: LimitSettings,
    cache: Cache,
    lineup: Lineup,
    jobs: Mapping[str, Job],
    admission: Admission,
) -> FastAPI:
    app = FastAPI(title="onnstream", version=version("onnstream"), summary="Click-through rates", openapi_url=None)
    tokens = Tokens(settings.tokens)
    registry = server_registry(cache, lineup.model_info, lineup.listed.values())
    guarded = {"security": tokens.security}
    allowance, refusals = Allowance(), documented(400, 401, 413, 415, 422, 429, 503)

    async def body_of(request: Request) -> bytes:
        body = await read_body(request, limits)
        refuse_query_string(request)
        if not (lineup.served or lineup.listed):
            raise Refusal(503, lineup.why_no_model())
        return body

    async def admit(request: Request, job: Job) -> bytes:
        """Does the job on the request's body, in its turn."""
        return await admission.run(job, await body_of(request))

    async def counted(request: Request, path: str) -> Response:
        started = time.perf_counter()
        try:
            require_token(tokens, request)
            answer = await admission.run(jobs[path], await body_of(request), started)
        except BaseException as error:
            REQUESTS[error.status_code if isinstance(error, Refusal) else 500].inc()
            raise
        return Response(answer, media_type="application/json")

    # These take the raw request and return bytes: FastAPI's validation would cost more than the scoring.
    @app.post("/predict", response_model=Prediction, responses=refusals, openapi_extra=guarded)
    async def predict(request: Request) -> Response:
        """Scores each candidate in its context."""
        return await counted(request, "/predict")

    @app.post("/predict/batch", response_model=Predictions, responses=refusals, openapi_extra=guarded)
    async def predict_batch(request: Request) -> Response:
        """Answers several requests at once. One bad request has them all refused, unless `partial` is true."""
        return await counted(request, "/predict/batch")

    @app.post("/choose", response_model=Choice, responses=refusals, openapi_extra=guarded)
    async def choose(request: Request) -> Response:
        """Draws the candidate to show: mostly the one that is worth most, and at times one that may turn out to be."""
        return await counted(request, "/choose")

    @app.post("/choose/batch", response_model=BatchOfChoices, responses=refusals, openapi_extra=guarded)
    async def choose_batch(request: Request) -> Response:
        """Makes several choices at once. One bad request has them all refused, unless `partial` is true."""
        return await counted(request, "/choose/batch")

    # The later one is the outer. So the shortcut's routes check the token themselves, and count their refusals.
    app.add_middleware(TokenCheck, tokens=tokens, open_paths={"/healthz", "/readyz", *PAGE_SHELL, *REFERENCE_SHELL})
    fast = {"/predict": predict, "/predict/batch": predict_batch, "/choose": choose, "/choose/batch": choose_batch}
    app.add_middleware(Shortcut, routes=fast)

    @app.post("/explain", response_model=Explanations, responses=refusals, openapi_extra=guarded)
    async def explain(request: Request) -> Response:
        """Says how much each field adds to the scores of each candidate, for a few candidates."""
        try:
            answer = await allowance.run(partial(explain_request, lineup), await body_of(request))
        except BadQuery as bad:
            raise Refusal.of(bad) from None
        return Response(answer, media_type="application/json")

    name = {"name": "name", "in": "query", "description": "One of `[serve] models`."}
    by_name = {"parameters": [name | {"schema": {"enum": list(settings.models)}}]} if settings.models else {}

    @app.get("/model", response_model=ModelInfo, responses=documented(401, 422, 503), openapi_extra=guarded | by_name)
    async def model(request: Request) -> Response:
        """The model in service, or the one that `name` asks for."""
        refuse_query_string(request, but="name" if settings.models else None)
        try:
            info = lineup.find(request.query_params.get("name")).info()
        except BadQuery as bad:
            raise Refusal.of(bad) from None
        absent = {key for key, value in info if value is None}
        return Response(info.model_dump_json(exclude=absent), media_type="application/json")

    @app.get("/healthz")
    async def healthz() -> Health:
        """200 while the process answers, with or without a model."""
        return Health(status="ok")

    @app.get("/readyz", responses=documented(503))
    async def readyz() -> Health:
        """200 once a model is loaded and warm."""
        if not lineup.served:
            raise Refusal(503, lineup.why_no_model(may_name=False))  # it needs no token
        return Health(status="ok")

    # Given a model, FastAPI would call this route's refusal plain text too.
    as_json = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}}
    refused: dict[int | str, dict[str, Any]] = {401: {"description": documented(401)[401]["description"], **as_json}}

    @app.get("/metrics", response_class=PlainTextResponse, responses=refused, openapi_extra=guarded)
    def metrics() -> Response:
        """Prometheus metrics, added up over all workers."""
        write_counts()
        write_model_counts()
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    app.include_router(page_routes(cache, lineup, admit))
    add_reference(app, cache, lineup)
    return app
