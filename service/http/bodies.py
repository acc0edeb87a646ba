"""The bodies of the POST routes: their schemas, and reading one from its connection."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http.codings import coding_of, inflate
from onnstream.service.http.refusal import Refusal

_INLINE_BYTES = 4096  # a larger body is inflated in a thread, so that other connections don't wait
CHOICE_EXAMPLE = {"values": [1.2, 0.8], "seed": "auction-91"}


def query_schema(limits: LimitSettings, names: Sequence[str]) -> dict[str, Any]:
    event = {"type": ["object", "null"], "maxProperties": limits.fields}
    return {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "features": event | {"description": "Values by field name, shared by all the candidates."},
            "candidates": {
                "type": ["array", "null"],
                "items": event,
                "maxItems": limits.candidates,
                "description": "A candidate's key replaces all that `features` has under that key. "
                "With no list, `features` is scored alone.",
            },
            "name": {
                "enum": [*names, None],
                "description": "One of `[serve] models`. With none, the model in service answers.",
            },
        },
        "examples": [{"features": {"site_id": "a91"}, "candidates": [{"ad": 1}, {"ad": 2}]}],
    }


def predict_schema(limits: LimitSettings, names: Sequence[str]) -> dict[str, Any]:
    schema = query_schema(limits, names)
    schema["properties"]["spread"] = {"type": ["boolean", "null"], "description": "If true, each score's spread too."}
    return schema


def choose_schema(limits: LimitSettings, names: Sequence[str]) -> dict[str, Any]:
    schema = query_schema(limits, names)
    schema["properties"]["candidates"] |= {
        "type": "array",
        "minItems": 1,
        "description": "What there is to choose from. A candidate's key replaces all that `features` has under it.",
    }
    schema["properties"]["values"] = {
        "type": ["array", "null"],
        "items": {"type": "number", "minimum": 0},
        "description": "What a click on each candidate is worth, so exactly one for each. With no list, all are 1.",
    }
    schema["properties"]["seed"] = {
        "type": ["string", "integer", "null"],
        "description": "The same seed and version give the same choice, so give each auction its own. "
        "A whole number is the same as its digits. With none, the draw is fresh.",
    }
    return schema | {"required": ["candidates"], "examples": [schema["examples"][0] | CHOICE_EXAMPLE]}


def batch_schema(request: dict[str, Any]) -> dict[str, Any]:
    requests = {"type": ["array", "null"], "description": "The limits count over all of them together."}
    flag = {"description": "If true, a bad request gets an error in its place, and the others are scored."}
    batch = {"type": "object", "additionalProperties": False}
    whole = {"requests": requests | {"items": request}, "partial": flag | {"enum": [False, None]}}
    any_item = {"anyOf": [request, {"description": "Anything else gets an error in its place."}]}
    in_part = {"requests": requests | {"items": any_item}, "partial": flag | {"const": True}}
    return {
        "anyOf": [
            batch | {"title": "All or none", "required": ["requests"], "properties": whole},
            batch | {"title": "Partial", "required": ["requests", "partial"], "properties": in_part},
        ],
        "examples": [{"requests": [*request["examples"], {"candidates": [{"site_id": "b07", "ad": 1}]}]}],
    }


def refuse_query_string(request: Request, but: str | None = None) -> None:
    """Whoever sends `?name=wide` expects it to count. A value may be a secret, so only a name is quoted."""
    if not request.scope["query_string"]:
        return
    names = [name for name, _ in request.query_params.multi_items()]
    if but in names:
        names.remove(but)
    if names:
        takes = f"takes no query parameters but one {but!r}" if but else "takes no query parameters"
        raise Refusal(422, f"{request.scope['path']} {takes}: remove {names[0]!r} from the URL")


async def read_body(request: Request, limits: LimitSettings) -> bytes:
    """Stops at the limit, as sent and as inflated. It reads nothing of a body that declares a size past it."""
    _check_body_size(int(request.headers.get("content-length", 0)), limits)
    pieces, size = [], 0
    try:
        async for piece in request.stream():
            size += len(piece)
            _check_body_size(size, limits)
            pieces.append(piece)
    except ClientDisconnect:
        raise Refusal(400, "the connection closed before the body ended") from None
    body = b"".join(pieces)
    if (headers := request.headers.getlist("content-encoding")) and (coding := coding_of(headers)):
        work = partial(inflate, body, coding, limits.request_bytes + 1)
        body = work() if size <= _INLINE_BYTES else await asyncio.to_thread(work)
        _check_body_size(len(body), limits, "the inflated body")
    return body


def _check_body_size(size: int, limits: LimitSettings, what: str = "the body") -> None:
    if size > limits.request_bytes:
        raise Refusal(413, f"{what} is too large: [limits] request_bytes allows {limits.request_bytes} bytes")
