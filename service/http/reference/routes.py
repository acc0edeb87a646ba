"""Swagger UI with no request to the internet, and a schema that fits the model in service."""

from copy import deepcopy
from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI, HTTPException, Response
from fastapi.responses import FileResponse, JSONResponse

from onnstream.service.http.lineup import Lineup
from onnstream.service.http.reference.requests import request_bodies
from onnstream.stream.following.cache import Cache

_HERE = Path(__file__).parent
_SWAGGER = Path(str(files("fastapi_offline") / "static"))
_FILES = {
    path.name: path for path in (_HERE / "start.js", _SWAGGER / "swagger-ui-bundle.js", _SWAGGER / "swagger-ui.css")
}
REFERENCE_SHELL = ("/docs", *(f"/docs/{name}" for name in _FILES))  # these say nothing of the model
_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; style-src 'self' 'unsafe-inline'"}


def add_reference(app: FastAPI, cache: Cache, lineup: Lineup) -> None:
    """Call it once the app has all its other routes."""
    schema = app.openapi()
    # FastAPI would name the scheme itself only for a dependency, which costs each request time.
    schema["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        info = lineup.model_info()
        shown = deepcopy(schema)
        status = cache.read_status()[1]
        features, suggested = info.features if info else None, status.suggested if status else {}
        for path, body in request_bodies(features, suggested, lineup.limits, list(lineup.listed)).items():
            shown["paths"][path]["post"]["requestBody"] = body
        return JSONResponse(shown, headers={"Cache-Control": "no-store"})

    @app.get("/docs", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_HERE / "index.html", headers=_POLICY)

    @app.get("/docs/{name}", include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404)
        return FileResponse(_FILES[name])
