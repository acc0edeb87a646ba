"""Bounds how long a caller may keep a worker waiting, how many may, and the bytes that they make it hold.

uvicorn times only the pause after an answer, and never closes a connection that stops in the middle of a request.
"""

import asyncio
import fcntl
import heapq
import logging
import resource
import socket
import struct
import termios
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from time import monotonic
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http.direct import DirectCycle, DirectRoutes
from onnstream.service.http.metrics import DROPPED_CONNECTIONS, DropReason
from onnstream.service.http.refusal import Refusal
from onnstream.service.http.settings import ServeSettings

logger = logging.getLogger(__name__)

_HEADER_BYTES, _HEADERS = 64 << 10, 256
_REQUEST_OVERHEAD_BYTES = 4096  # uvicorn's objects for one request
_OTHER_FILES = 256  # that a worker may need to open
_NOT_HTTP = "Invalid HTTP request received."


class ConnectionBudget:
    """One worker's. At a limit it drops the callers that keep it waiting, so that a prompt one is always served."""

    def __init__(self, settings: ServeSettings, limits: LimitSettings) -> None:
        self.request_seconds = settings.request_seconds
        self.max_bytes = max(settings.buffer_mb << 20, 2 * limits.request_bytes)
        self.held_bytes = 0
        self.connections: set[HttpConnection] = set()
        self._max_connections = _allow_open_files(settings.connections)

    def add(self, connection: "HttpConnection") -> None:
        self.connections.add(connection)
        if len(self.connections) <= self._max_connections:
            return
        unfinished = [each for each in self.connections if each.receiving]
        idle = [each for each in self.connections if each.is_idle]
        # A few unfinished requests are normal: every new connection starts as one.
        spare = unfinished if len(unfinished) > max(1, self._max_connections // 8) or not idle else idle
        # Several at a time, so that a flood doesn't cost a search for each connection.
        for each in heapq.nsmallest(1 + len(spare) // 64, spare, key=attrgetter("since")):
            each.drop("too_many", Refusal(429, "the server has too many connections; try another replica"))

    def shed_bytes(self) -> None:
        """Whole requests that wait to be scored are left alone: the queue has its own bound."""
        waited_for = (each for each in self.connections if each.held_bytes and each.keeps_us_waiting)
        for each in sorted(waited_for, key=attrgetter("held_bytes"), reverse=True):
            if self.held_bytes <= self.max_bytes * 7 // 8:
                break
            each.drop("too_many_bytes", Refusal(429, "the server's buffers are full; try another replica"))


@dataclass(slots=True)
class _Exchange:
    """A request, from its first byte until its answer is written."""

    cycle: RequestResponseCycle | DirectCycle | None = None  # once its headers are whole
    size: int = _REQUEST_OVERHEAD_BYTES

    def free(self) -> None:
        """uvicorn keeps a connection's last request until the next one comes."""
        if isinstance(self.cycle, RequestResponseCycle):
            self.cycle.body, self.cycle.scope["headers"] = bytearray(), []


class HttpConnection(HttpToolsProtocol):
    """A request only notes the time. One timer for each connection looks at it, and sets itself again."""

    def __init__(self, budget: ConnectionBudget, routes: DirectRoutes, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._budget, self._routes = budget, routes
        self._direct: DirectCycle | None = None  # while its body is being read
        self.receiving = True  # a request is unfinished, or the first has yet to begin
        self.since = monotonic()  # when that request began, or else when the last request or answer ended
        self.held_bytes = 0
        self._exchanges: deque[_Exchange] = deque()  # several where the caller pipelines
        self._header_bytes = 0  # received since the last byte of a body
        self._backlog_bytes = 0  # of answers that the socket has no room for

    @property
    def is_idle(self) -> bool:
        return not (self.receiving or self._exchanges)

    @property
    def keeps_us_waiting(self) -> bool:
        return self.receiving or self._backlog_bytes > 0 or len(self._exchanges) > 1

    @property
    def _is_in_headers(self) -> bool:
        """A request that offers an upgrade stays so until its headers have been read again."""
        return bool(self._exchanges) and self._exchanges[-1].cycle is None

    def drop(self, reason: DropReason, refusal: Refusal | None = None) -> None:
        """The refusal is sent only where the caller would take it for the answer to its one open request."""
        DROPPED_CONNECTIONS[reason].inc()
        unanswered = [not (each.cycle and each.cycle.response_started) for each in self._exchanges]
        self._release()
        if self._unsent_bytes():
            with suppress(OSError):  # or the kernel would go on holding them
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()
            return
        if refusal and unanswered == [True] and not self.transport.is_closing():
            self.transport.write(refusal.as_last_response())
        self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(min(self._budget.request_seconds, self.timeout_keep_alive), self._check_time)
        self._budget.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()
        if isinstance(self.cycle, DirectCycle):
            self.cycle = None  # type: ignore[assignment]  # uvicorn would wake its task, and it has none
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        self._parse(data)
        if self._header_bytes > _HEADER_BYTES or len(self.headers or ()) > _HEADERS:
            detail = f"the headers are too large: at most {_HEADERS} are allowed, of {_HEADER_BYTES} bytes in all"
            self.drop("large_headers", Refusal(431, detail))
        elif self._exchanges:  # otherwise this is the rest of a refused body, which is thrown away
            self._exchanges[-1].size += len(data)
            self._hold(len(data))
            if self._budget.held_bytes > self._budget.max_bytes:
                self._budget.shed_bytes()

    def _parse(self, data: bytes | memoryview) -> None:
        """In place of uvicorn's own, which loses all that follows the headers of an offer to upgrade."""
        self._unset_keepalive_if_required()
        try:
            while True:
                try:
                    self.parser.feed_data(data)
                    return
                except httptools.HttpParserUpgrade as offer:
                    data = memoryview(data)[offer.args[0] :]
                self._decline_upgrade()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # the latter is CONNECT, which is no offer
            self.logger.warning(_NOT_HTTP)
            self.send_400_response(_NOT_HTTP)

    def _decline_upgrade(self) -> None:
        """The parser has taken the request to end with its headers. A new one reads them again, less the offer."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        headers = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self.parser.feed_data(b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(headers)))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._is_in_headers:  # the same request, after its offer was declined
            return
        if not self.receiving:
            self.receiving, self.since = True, monotonic()
        self._exchanges.append(_Exchange())
        self._hold(_REQUEST_OVERHEAD_BYTES)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if len(self._exchanges) == 1 and not self._backlog_bytes and (direct := self._routes.cycle_for(self)):
            self.cycle = self._direct = direct  # type: ignore[assignment]
        else:
            super().on_headers_complete()
        self._exchanges[-1].cycle = self.cycle

    def on_body(self, body: bytes) -> None:
        if self._direct:
            self._direct.pieces.append(body)
        else:
            super().on_body(body)
        self._header_bytes = 0

    def on_message_complete(self) -> None:
        if self._is_in_headers:
            return
        self.receiving, self.since, self._header_bytes = False, monotonic(), 0
        if direct := self._direct:
            self._direct = None
            direct.end_body()
        else:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        exchange = self._exchanges.popleft()
        exchange.free()
        self._hold(-exchange.size)
        if not self._exchanges:
            self.headers = []
        if not self.receiving:
            self.since = monotonic()
        if self.pipeline or self.flow.read_paused:  # otherwise it would only set a timer, and this has its own
            super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_backlog(self.transport.get_write_buffer_size())
        if self._budget.held_bytes > self._budget.max_bytes:
            self.loop.call_soon(self._budget.shed_bytes)  # not in the middle of a write

    def resume_writing(self) -> None:
        super().resume_writing()
        self._set_backlog(0)

    def _check_time(self) -> None:
        allowed, idle, waited = self._budget.request_seconds, self.timeout_keep_alive, monotonic() - self.since
        if waited >= allowed and self.receiving:
            detail = f"the request did not arrive in time: [serve] request_seconds allows {allowed:g}"
            self.drop("slow_request" if self.scope else "silent", Refusal(408, detail))
        elif waited >= allowed and self._unsent_bytes():
            self.drop("unread_answer")
        else:
            if waited >= idle and self.is_idle:
                self.transport.close()  # which waits for an answer that is unsent
            pause = min(limit - waited if waited < limit else limit for limit in (allowed, idle))
            self._timer = self.loop.call_later(pause, self._check_time)

    @property
    def _socket(self) -> socket.socket:
        return self.transport.get_extra_info("socket")

    def _unsent_bytes(self) -> int:
        """Most answers fit the kernel's buffer whole, so the transport's own count says little."""
        in_kernel = 0
        with suppress(OSError):
            (in_kernel,) = struct.unpack("i", fcntl.ioctl(self._socket.fileno(), termios.TIOCOUTQ, bytes(4)))
        return in_kernel + self.transport.get_write_buffer_size()

    def _set_backlog(self, size: int) -> None:
        self._hold(size - self._backlog_bytes)
        self._backlog_bytes = size

    def _hold(self, size: int) -> None:
        self.held_bytes += size
        self._budget.held_bytes += size

    def _release(self) -> None:
        self._timer.cancel()
        self._budget.connections.discard(self)
        self._hold(-self.held_bytes)
        self._backlog_bytes = 0
        self.pipeline.clear()
        while self._exchanges:
            exchange = self._exchanges.pop()
            exchange.free()
            if isinstance(exchange.cycle, DirectCycle):
                exchange.cycle.abandon()
            elif exchange.cycle:  # uvicorn tells only the newest, and an older one would write to a closed socket
                exchange.cycle.disconnected = True
                exchange.cycle.message_event.set()


def _allow_open_files(connections: int) -> int:
    """Raises this process's limit on open files, and returns how many of the connections fit under it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + _OTHER_FILES
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    if allowed == wanted:
        return connections
    fitting = max(allowed // 2, allowed - _OTHER_FILES)
    logger.warning("The limit of %d open files leaves room for only %d of [serve] connections", hard, fitting)
    return min(connections, fitting)
