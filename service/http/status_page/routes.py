"""The page, its files and the JSON that it asks for."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from onnstream.service.http.admission import Job
from onnstream.service.http.answering import EXAMINE
from onnstream.service.http.lineup import Lineup
from onnstream.service.http.model_counts import read_model_counts
from onnstream.service.http.status_page.situation import Situation
from onnstream.service.http.status_page.summary import summarise
from onnstream.stream.following.cache import Cache

_STATIC = Path(__file__).with_name("static")
PAGE_SHELL = ("/", *(f"/status/{path.name}" for path in _STATIC.iterdir()))  # these say nothing of the model
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-store"}

# Gives a request's body to the models, under the limits and the queue of /predict.
Admit = Callable[[Request, Job], Awaitable[bytes]]


def page_routes(cache: Cache, lineup: Lineup, admit: Admit) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    files = {path.name: path.read_bytes() for path in _STATIC.iterdir()}

    @routes.get("/")
    async def page() -> Response:
        return await static_file("index.html")

    # Not async, so that it runs in a thread and no prediction waits for it.
    @routes.get("/status/summary")
    def summary() -> Response:
        name, status = cache.read_status()
        situation = Situation(
            time.time(),
            cache.read_offer(),
            lineup.model_info(),
            status,
            cache.read_standings(),
            {name: each.model_info() or each.why_absent for name, each in lineup.listed.items()},
            read_model_counts(cache.metrics_folder),
            name,
            cache.read_milestones(name),
        )
        body = msgspec.json.encode(summarise(situation))
        return Response(body, media_type="application/json", headers=_HEADERS)

    @routes.post("/status/predict")
    async def predict(request: Request) -> Response:
        job = Job(partial(EXAMINE.answer, lineup))
        return Response(await admit(request, job), media_type="application/json", headers=_HEADERS)

    @routes.get("/status/{name}")
    async def static_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=_MEDIA_TYPES[Path(name).suffix], headers=_HEADERS)

    return routes
