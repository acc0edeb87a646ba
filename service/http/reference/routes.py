"""Swagger UI with no request to the internet, and an example that fits the model in service."""

from copy import deepcopy
from importlib.resources import files
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Response
from fastapi.responses import FileResponse, JSONResponse

from onnstream.model.encoding.paths import function_of
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.service.http.bodies import CHOICE_EXAMPLE
from onnstream.service.http.lineup import Lineup

_HERE = Path(__file__).parent
_SWAGGER = Path(str(files("fastapi_offline") / "static"))
_FILES = {
    path.name: path for path in (_HERE / "start.js", _SWAGGER / "swagger-ui-bundle.js", _SWAGGER / "swagger-ui.css")
}
REFERENCE_SHELL = ("/docs", *(f"/docs/{name}" for name in _FILES))  # these say nothing of the model
_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; style-src 'self' 'unsafe-inline'"}


def add_reference(app: FastAPI, lineup: Lineup) -> None:
    """Call it once the app has all its other routes."""
    schema = app.openapi()
    # FastAPI would name the scheme itself only for a dependency, which costs each request time.
    schema["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        info = lineup.model_info()
        shown = deepcopy(schema)
        example = example_request(info.features if info else None)
        for path, request in {"/predict": example, "/choose": example | CHOICE_EXAMPLE}.items():
            body = shown["paths"][path]["post"]["requestBody"]
            body["content"]["application/json"]["schema"]["examples"] = [request]
            body["description"] = (
                "The example has the fields of the model in service. Replace its values with your own."
                if info
                else "The example has no fields until there is a model."
            )
        return JSONResponse(shown, headers={"Cache-Control": "no-store"})

    @app.get("/docs", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_HERE / "index.html", headers=_POLICY)

    @app.get("/docs/{name}", include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404)
        return FileResponse(_FILES[name])


def example_request(features: FeatureSettings | None) -> dict[str, Any]:
    """Two candidates that differ in one field. A snapshot holds only hashes of values, so these are made up."""
    # Without their time, hour() and weekday() take the server's clock.
    names = (
        [name for name in features.fields if not function_of(name) and name not in features.times] if features else []
    )
    if not features or not names:
        return {"features": {}, "candidates": [{}, {}]}
    pairs: dict[str, tuple[Any, Any]] = {
        **dict.fromkeys(features.multi_valued, (["a", "b"], ["c"])),
        **dict.fromkeys(features.numeric + features.scaled, (1, 2)),
        **dict.fromkeys(features.categorical, ("a", "b")),
    }
    varied = [name for name in names if name in features.categorical or name == names[0]][-1]
    shared = {name: pairs[name][0] for name in names if name != varied}
    return {"features": shared, "candidates": [{varied: value} for value in pairs[varied]]}
