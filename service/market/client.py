"""A bidder's connection to a server."""

import http.client
import ipaddress
import logging
import threading
import time
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import msgspec
from pydantic import SecretStr

from onnstream.model.errors import Failure
from onnstream.service.http.settings import ServeSettings
from onnstream.stream.credentials import is_passing

log = logging.getLogger(__name__)

_ANSWER_SECONDS, _PATIENCE_SECONDS = 30, 120
_LOADING_SECONDS = 5  # for which a server that has just started is not believed to have no model
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_MOST_ANSWER_BYTES, _QUOTED_LETTERS = 64 << 20, 300
_CURES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "Give one of its tokens in ONNSTREAM_SERVE__TOKENS",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "Give this command the server's own [limits]",
    HTTPStatus.UNPROCESSABLE_ENTITY: "Check --name, and give this command the server's own [limits]",
}
_NO_MODEL = "it has no model"
_CHECK_ADDRESS = "Check that `onnstream serve` runs there, or give another --url"


class Stopped(Exception):
    """The command was told to stop while it waited for the server."""


class ScoredAds(msgspec.Struct):
    """An answer of /predict, or with its last two members, of /choose."""

    version: int
    ctr: list[float] = []
    spread: list[float] = []
    choice: int = 0
    propensities: list[float] = []


class _Responses(msgspec.Struct):
    responses: list[ScoredAds]


class _Complaint(msgspec.Struct):
    detail: str


def url_of(serve: ServeSettings) -> str:
    """Where this machine reaches a server with these settings."""
    try:
        address = ipaddress.ip_address(serve.host)
    except ValueError:
        return f"http://{serve.host}:{serve.port}"
    if address.version == 4:
        return f"http://{'127.0.0.1' if address.is_unspecified else address}:{serve.port}"
    return f"http://[{'::1' if address.is_unspecified else address}]:{serve.port}"


class ServerClient:
    """Waits out a restart or an overload. It follows no redirect, which would take the token elsewhere."""

    def __init__(
        self,
        url: str,
        stopping: threading.Event,
        token: SecretStr | None = None,
        patience_seconds: float = _PATIENCE_SECONDS,
    ) -> None:
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection, self._prefix = kind(parts.netloc, timeout=_ANSWER_SECONDS), parts.path.rstrip("/")
        self._server = f"The server at {parts.scheme}://{parts.netloc}"
        self._stopping, self._patience_seconds = stopping, patience_seconds
        self._answering_since: float | None = None
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token.get_secret_value()}"

    def close(self) -> None:
        self._connection.close()

    def ask(self, route: str, requests: list[dict[str, Any]]) -> list[ScoredAds] | None:
        """The answers of a route such as /choose to a batch, or None while the server has no model for it."""
        status, body = self._post_patiently(f"{route}/batch", msgspec.json.encode({"requests": requests}))
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            return None
        if status != HTTPStatus.OK:
            cure = _CURES.get(status, _CHECK_ADDRESS)
            raise Failure(f"{self._server} refuses {route}/batch (HTTP {status}{_detail_in(body)}). {cure}")
        try:
            answers = msgspec.json.decode(body, type=_Responses).responses
        except msgspec.DecodeError:
            answers = []
        if len(answers) != len(requests):
            raise Failure(f"{self._server} does not answer {route}/batch as onnstream does. {_CHECK_ADDRESS}")
        return answers

    def _post_patiently(self, path: str, body: bytes) -> tuple[int, bytes]:
        give_up_at, pause = time.monotonic() + self._patience_seconds, _FIRST_PAUSE_SECONDS
        while True:
            try:
                status, answer = self._post(path, body)
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                self._answering_since = None
                trouble = getattr(error, "strerror", None) or type(error).__name__
            else:
                self._answering_since = self._answering_since or time.monotonic()
                is_up = time.monotonic() - self._answering_since >= _LOADING_SECONDS
                # The server's own 503 says that it has no model, and a proxy's that the server is away.
                has_no_model = status == HTTPStatus.SERVICE_UNAVAILABLE and bool(_detail_in(answer))
                if not is_passing(status) or (has_no_model and is_up):
                    return status, answer
                trouble = _NO_MODEL if has_no_model else f"HTTP {status}"
            if time.monotonic() >= give_up_at and trouble != _NO_MODEL:
                raise Failure(f"{self._server} gives no answer ({trouble}). {_CHECK_ADDRESS}")
            if pause < _LONGEST_PAUSE_SECONDS <= 2 * pause and trouble != _NO_MODEL:
                log.warning("%s gives no answer (%s). Waiting for it", self._server, trouble)
            if self._stopping.wait(pause):
                raise Stopped
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _post(self, path: str, body: bytes) -> tuple[int, bytes]:
        self._connection.request("POST", self._prefix + path, body, self._headers)
        with self._connection.getresponse() as response:
            answer = response.read(_MOST_ANSWER_BYTES)
            if response.length:  # a read of so many bytes takes an early end for the whole
                raise http.client.IncompleteRead(b"")
            return response.status, answer


def _detail_in(body: bytes) -> str:
    try:
        detail = msgspec.json.decode(body, type=_Complaint).detail
    except msgspec.DecodeError:
        return ""
    return ": " + "".join(filter(str.isprintable, detail[:_QUOTED_LETTERS]))
