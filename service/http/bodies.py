"""Reads the body of a POST from its connection."""

import asyncio
from functools import partial

from fastapi import Request
from starlette.requests import ClientDisconnect

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http.codings import coding_of, inflate
from onnstream.service.http.refusal import Refusal

_INLINE_BYTES = 4096  # a larger body is inflated in a thread, so that other connections don't wait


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
