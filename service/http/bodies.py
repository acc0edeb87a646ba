"""The bodies of the POST routes: their schemas, and reading one from its connection."""

from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http.refusal import Refusal


def query_schema(limits: LimitSettings) -> dict[str, Any]:
    event = {"type": "object", "maxProperties": limits.fields}
    return {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "features": event | {"description": "Values by field name, shared by all the candidates."},
            "candidates": {
                "type": "array",
                "items": event,
                "maxItems": limits.candidates,
                "description": "Each is laid over `features`, field by field. Leave it out to score `features` alone.",
            },
        },
        "examples": [{"features": {"site_id": "a91"}, "candidates": [{"ad": 1}, {"ad": 2}]}],
    }


def batch_schema(limits: LimitSettings) -> dict[str, Any]:
    request = query_schema(limits)
    requests = {"type": "array", "items": request, "description": "The limits count over all of them together."}
    return {
        "type": "object",
        "additionalProperties": False,
        "required": ["requests"],
        "properties": {"requests": requests},
        "examples": [{"requests": [*request["examples"], {"features": {"site_id": "b07", "ad": 1}}]}],
    }


async def read_body(request: Request, limits: LimitSettings) -> bytes:
    """Stops at the limit, and reads nothing of a body that declares a size past it."""
    _check_body_size(int(request.headers.get("content-length", 0)), limits)
    pieces, size = [], 0
    try:
        async for piece in request.stream():
            size += len(piece)
            _check_body_size(size, limits)
            pieces.append(piece)
    except ClientDisconnect:
        raise Refusal(400, "the connection closed before the body ended") from None
    return b"".join(pieces)


def _check_body_size(size: int, limits: LimitSettings) -> None:
    if size > limits.request_bytes:
        raise Refusal(413, f"the body is too large: [limits] request_bytes allows {limits.request_bytes} bytes")
