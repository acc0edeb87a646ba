"""The answer to a request that is not served."""

import json
from http import HTTPStatus

from fastapi import HTTPException
from pydantic import BaseModel, Field

from onnstream.model.serving.envelopes import BadQuery

_MAX_DETAIL = 400  # it may quote a key of any length
_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 415: {"Accept-Encoding": "gzip, deflate"}, 429: _RETRY, 503: _RETRY}
STATUS_OF = {"not_json": 400, "too_large": 413, "invalid": 422, "unavailable": 503}  # by the kind of a BadQuery
_MEANINGS = {
    400: "The body is not JSON, or is not compressed as its Content-Encoding says.",
    401: "The server has tokens, and the request holds none of them.",
    413: "The body, or one event in it, has too many bytes. A compressed body must fit when inflated too.",
    415: "The Content-Encoding is neither gzip nor deflate.",
    422: "The URL has a query, or a key, a type, a value or the model's name is wrong, or a limit is passed.",
    429: "The server is overloaded. Retry-After says when to try again.",
    503: "The model that was asked is not loaded, or has no score that is fit to choose by.",
}


class Problem(BaseModel):
    detail: str = Field(description="What was wrong, and where.")


class Refusal(HTTPException):
    def __init__(self, status: int, detail: str) -> None:
        if len(detail) > _MAX_DETAIL:
            detail = f"{detail[: _MAX_DETAIL // 2]}...{detail[-_MAX_DETAIL // 2 :]}"
        # Half a surrogate pair in a quoted key could not be sent as UTF-8.
        super().__init__(status, detail.encode(errors="backslashreplace").decode(), _HEADERS.get(status))

    @staticmethod
    def of(bad: BadQuery) -> "Refusal":
        return Refusal(STATUS_OF[bad.kind], str(bad))

    def as_last_response(self) -> bytes:
        """For a connection that is closed before a route can answer."""
        body = json.dumps({"detail": self.detail})
        headers = {"content-type": "application/json", "content-length": len(body), "connection": "close"}
        lines = (f"{name}: {value}\r\n" for name, value in {**headers, **(self.headers or {})}.items())
        status = HTTPStatus(self.status_code)
        return f"HTTP/1.1 {status.value} {status.phrase}\r\n{''.join(lines)}\r\n{body}".encode()


def documented(*statuses: int) -> dict[int | str, dict[str, object]]:
    """These refusals, as a route's `responses`."""
    return {status: {"model": Problem, "description": _MEANINGS[status]} for status in statuses}
