"""Answers a bidder's usual request on its connection, with no ASGI: uvicorn's task and messages cost more than scoring.

Any other request, such as one that is compressed, pipelined or refused for its headers, takes the routes of app.py.
"""

import logging
import time
from collections.abc import Mapping

import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from onnstream.service.http.admission import Admission, Job, Outcome
from onnstream.service.http.lineup import Lineup
from onnstream.service.http.metrics import REQUESTS
from onnstream.service.http.refusal import Refusal
from onnstream.service.tokens import Tokens

logger = logging.getLogger(__name__)

_UNUSUAL = frozenset([b"content-encoding", b"transfer-encoding", b"expect"])
_JSON, _TEXT = b"content-type: application/json\r\n", b"content-type: text/plain; charset=utf-8\r\n"


class DirectCycle:
    """One request and its answer. It stands in for uvicorn's RequestResponseCycle, whose flags uvicorn goes by."""

    response_started = response_complete = disconnected = False

    def __init__(self, connection: HttpToolsProtocol, admission: Admission, job: Job) -> None:
        self._connection, self._admission, self._job = connection, admission, job
        self._started = time.perf_counter()
        self.keep_alive = connection.parser.should_keep_alive()
        self.pieces: list[bytes] = []  # of the body
        self._is_whole = False

    def end_body(self) -> None:
        body, self.pieces, self._is_whole = b"".join(self.pieces), [], True
        self._admission.add(self._job, body, self._reply, self._started)

    def abandon(self) -> None:
        if not self._is_whole:
            REQUESTS[400].inc()
        self.disconnected, self.pieces = True, []

    def _reply(self, outcome: Outcome) -> None:
        if isinstance(outcome, bytes):
            self._send(200, _JSON, outcome)
            return
        if isinstance(outcome, Refusal):
            status, body = outcome.status_code, msgspec.json.encode({"detail": outcome.detail})
            lines = [f"{name.lower()}: {value}\r\n" for name, value in (outcome.headers or {}).items()]
            headers = "".join(lines).encode() + _JSON
        else:
            logger.error("A request failed", exc_info=outcome)
            status, headers, body, self.keep_alive = 500, _TEXT, b"Internal Server Error", False
        REQUESTS[status].inc()
        self._send(status, headers, body)

    def _send(self, status: int, headers: bytes, body: bytes) -> None:
        connection = self._connection
        if self.disconnected or connection.transport.is_closing():
            return
        for header in connection.server_state.default_headers:
            headers += b"%s: %s\r\n" % header
        if not self.keep_alive:
            headers += b"connection: close\r\n"
        self.response_started = self.response_complete = True
        connection.transport.write(
            b"%s%scontent-length: %d\r\n\r\n%s" % (STATUS_LINE[status], headers, len(body), body)
        )
        if not self.keep_alive:
            connection.transport.close()
        connection.on_response_complete()


class DirectRoutes:
    def __init__(self, jobs: Mapping[str, Job], admission: Admission, tokens: Tokens, lineup: Lineup) -> None:
        """`jobs` are those for POST, by path."""
        self._jobs = {path.encode(): job for path, job in jobs.items()}
        self._admission, self._tokens, self._lineup = admission, tokens, lineup

    def cycle_for(self, connection: HttpToolsProtocol) -> DirectCycle | None:
        """Of the request whose headers it has just read, if that is a usual one."""
        job, parser, lineup = self._jobs.get(connection.url), connection.parser, self._lineup
        if not job or parser.get_method() != b"POST" or parser.get_http_version() != "1.1":
            return None
        headers = dict(reversed(connection.headers))  # the first of a name counts, as in the routes
        is_usual = (
            _UNUSUAL.isdisjoint(headers)
            and int(headers.get(b"content-length", 0)) <= lineup.limits.request_bytes
            and self._tokens.allow(headers.get(b"authorization", b"").decode("latin-1"))
            and (lineup.listed or lineup.served)
        )
        return DirectCycle(connection, self._admission, job) if is_usual else None
