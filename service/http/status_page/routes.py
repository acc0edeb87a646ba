"""The page, its files and the JSON that it polls."""

from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from service.http.auth import Tokens
from service.http.cache import Cache
from service.http.model_info import ModelInfo
from service.http.reloader import Reloader
from service.http.served import Served
from service.http.status_page.summary import summarise
from stream.status import Status

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}

# Gives a request's body to the model in service, under the tokens, the limits and the queue of /predict.
Admit = Callable[[Request, Callable[[Served, bytes], bytes]], Awaitable[bytes]]


def page_routes(cache: Cache, reloader: Reloader, tokens: Tokens, admit: Admit) -> APIRouter:
    return router(cache.read_status, reloader.model_info)


def router(get_status: Callable[[], Status | None], get_model_info: Callable[[], ModelInfo | None]) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    files = {path.name: path.read_bytes() for path in _STATIC.iterdir()}

    @routes.get("/")
    async def page() -> Response:
        return await static_file("index.html")

    @routes.get("/status/summary")
    async def summary() -> Response:
        body = msgspec.json.encode(summarise(get_status(), get_model_info()))
        return Response(body, media_type="application/json", headers=_HEADERS)

    @routes.get("/status/{name}")
    async def static_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=_MEDIA_TYPES[Path(name).suffix], headers=_HEADERS)

    return routes
