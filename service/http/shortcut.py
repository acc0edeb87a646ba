"""Takes the routes that bidders wait for past FastAPI's routing, which costs as much as scoring one candidate."""

from collections.abc import Awaitable, Callable, Mapping

from fastapi import Request, Response
from fastapi.exception_handlers import http_exception_handler
from starlette.types import ASGIApp, Receive, Scope, Send

from onnstream.service.http.refusal import Refusal


class Shortcut:
    def __init__(self, app: ASGIApp, routes: Mapping[str, Callable[[Request], Awaitable[Response]]]) -> None:
        """`routes` are those for POST, by path."""
        self._app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not (route := self._routes.get(scope["path"])):
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            response = await route(request)
        except Refusal as refusal:
            response = await http_exception_handler(request, refusal)
        await response(scope, receive, send)
