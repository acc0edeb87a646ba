"""The bodies of the POST routes: their schemas, and reading one from its connection."""

import asyncio
from functools import partial
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http.codings import coding_of, inflate
from onnstream.service.http.refusal import Refusal

_INLINE_BYTES = 4096  # a larger body is inflated in a thread, so that other connections don't wait


def query_schema(limits: LimitSettings) -> dict[str, Any]:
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
        },
        "examples": [{"features": {"site_id": "a91"}, "candidates": [{"ad": 1}, {"ad": 2}]}],
    }


def batch_schema(limits: LimitSettings) -> dict[str, Any]:
    request = query_schema(limits)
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
        "examples": [{"requests": [*request["examples"], {"features": {"site_id": "b07", "ad": 1}}]}],
    }


def refuse_query_string(request: Request) -> None:
    """Whoever sends `?name=wide` expects it to count. A value may be a secret, so only a name is quoted."""
    if request.scope["query_string"] and (names := list(request.query_params)):
        raise Refusal(422, f"{request.scope['path']} takes no query parameters: remove {names[0]!r} from the URL")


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
