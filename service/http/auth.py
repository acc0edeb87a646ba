"""Asks for a token on every path that is not listed as open, so that a new route is guarded from the start."""

from collections.abc import Collection

from fastapi import Request
from fastapi.exception_handlers import http_exception_handler
from starlette.types import ASGIApp, Receive, Scope, Send

from onnstream.service.http.refusal import Refusal
from onnstream.service.tokens import NO_TOKEN, Tokens


def require_token(tokens: Tokens, request: Request) -> None:
    if not tokens.allow(request.headers.get("authorization", "")):
        raise Refusal(401, NO_TOKEN)


class TokenCheck:
    def __init__(self, app: ASGIApp, tokens: Tokens, open_paths: Collection[str]) -> None:
        self._app, self._tokens, self._open_paths = app, tokens, open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and scope["path"] not in self._open_paths:
            request = Request(scope, receive)
            try:
                require_token(self._tokens, request)
            except Refusal as refusal:
                answer = await http_exception_handler(request, refusal)
        await answer(scope, receive, send)
