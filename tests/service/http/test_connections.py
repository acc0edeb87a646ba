"""Callers that are slow, stuck or many, against a worker with short limits."""

import http.client
import json
import logging
import select
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http import connections, worker
from onnstream.service.http.metrics import DROPPED_CONNECTIONS
from tests.support.processes import wait_for
from tests.support.servers import Author, serving_here

TCP_ESTABLISHED = 1


def post(body, length=None):
    return b"POST /predict HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s" % (length or len(body), body)


REQUEST = post(b"{}")
LONG_ANSWER = post(json.dumps({"candidates": [{}] * 3000}).encode())


class Caller(socket.socket):
    def __init__(self, port):
        super().__init__()
        self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.settimeout(60)
        self.connect(("127.0.0.1", port))

    @property
    def is_open(self):
        """Without reading anything."""
        return self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == TCP_ESTABLISHED

    def offer(self, data):
        with suppress(ConnectionError):
            self.sendall(data)
        return self

    def answer(self):
        response = http.client.HTTPResponse(self)
        response.begin()
        return response.status, json.load(response)

    def is_served(self):
        return self.offer(REQUEST).answer()[0] == 200


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    author = Author(tmp_path_factory.mktemp("store"))
    author.publish()
    return author.store.url


@pytest.fixture
def start(store, caplog):
    """Starts a worker, and gives a function that connects to it. The worker must log no error."""
    with ExitStack() as stack:

        def start(**settings):
            port = stack.enter_context(serving_here(store, **settings)).port
            return lambda data=b"": stack.enter_context(Caller(port)).offer(data)

        yield start
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
def dropped():
    def counts():
        return {reason: counter.collect()[0].samples[0].value for reason, counter in DROPPED_CONNECTIONS.items()}

    before = counts()
    return lambda: {reason: count - before[reason] for reason, count in counts().items() if count > before[reason]}


def test_a_caller_that_stops_anywhere_is_dropped_and_one_that_rests_between_requests_is_not(start, dropped):
    connect = start(request_seconds=1.5)
    resting, stray_line, second = connect(), connect(), connect()
    assert resting.is_served() and stray_line.is_served() and second.is_served()
    stray_line.offer(b"\r\n")
    half_sent = [connect(REQUEST[:20]), connect(REQUEST[:-1]), second.offer(REQUEST[:20])]
    refused_midway = connect(post(b"{", length=2**30))
    assert refused_midway.answer()[0] == 413
    silent, dripping = connect(), connect(post(b"", length=100_000))
    not_reading = [connect(LONG_ANSWER), connect(b"GET /docs/swagger-ui-bundle.js HTTP/1.1\r\n\r\n" * 20)]

    stopped = [silent, dripping, refused_midway, *half_sent, *not_reading]
    wait_for(lambda: dripping.offer(b" ") and not any(caller.is_open for caller in stopped), seconds=25)
    assert dropped() == {"silent": 1, "slow_request": 5, "unread_answer": 2}
    assert silent.recv(1) == refused_midway.recv(1) == b""
    for caller in half_sent:
        status, problem = caller.answer()
        assert status == 408 and "[serve] request_seconds" in problem["detail"]

    resting.offer(REQUEST[:20])  # its time counts from here
    time.sleep(0.1)
    assert resting.offer(REQUEST[20:]).answer()[0] == 200
    assert stray_line.is_served()


def test_an_idle_connection_is_closed_in_the_end_whatever_it_sent_last(start, monkeypatch):
    monkeypatch.setattr(worker, "_IDLE_CONNECTION_SECONDS", 1)
    connect = start(request_seconds=1)
    callers = [connect(), connect()]
    assert all(caller.is_served() for caller in callers)
    callers[0].offer(b"\r\n")
    wait_for(lambda: not any(caller.is_open for caller in callers), seconds=25)


def test_a_flood_of_connections_takes_the_place_of_neither_a_kept_one_nor_a_new_caller(start, dropped):
    connect = start(connections=16)
    kept = [connect() for _ in range(8)]
    assert all(caller.is_served() for caller in kept)
    flood = [connect(REQUEST[: number % 2 * 20]) for number in range(100)]
    assert connect().is_served()
    assert all(caller.is_served() for caller in kept)
    assert [caller.is_open for caller in flood] == [False] * 93 + [True] * 7
    assert dropped() == {"too_many": 93}


def test_where_kept_connections_fill_the_limit_the_longest_idle_makes_room(start):
    connect = start(connections=4)
    callers = []
    for _ in range(6):
        callers.append(connect())
        assert callers[-1].is_served()
    assert [caller.is_open for caller in callers] == [False] * 2 + [True] * 4


def test_unfinished_bodies_are_dropped_largest_first_when_they_fill_the_buffers(start, dropped):
    connect = start(buffer_mb=1, limits=LimitSettings(request_bytes=500_000))
    small = connect(REQUEST[:-1])
    large = [connect(post(b" " * 300_000, length=500_000)) for _ in range(10)]
    wait_for(lambda: sum(caller.is_open for caller in large) <= 3, seconds=25)
    assert small.offer(REQUEST[-1:]).answer()[0] == 200
    assert set(dropped()) == {"too_many_bytes"}


def test_answered_and_abandoned_requests_give_their_bytes_back(start, dropped):
    connect = start(buffer_mb=1, limits=LimitSettings(request_bytes=500_000))
    kept, largest = connect(), post(b"{}".ljust(500_000))
    for _ in range(5):
        abandoned = connect(largest[:200_000])
        abandoned.shutdown(socket.SHUT_WR)
        assert abandoned.recv(1) == b""
        assert kept.offer(largest).answer()[0] == 200
        assert kept.offer(post(b" " * 600_000)).answer()[0] == 413
    assert dropped() == {}


def test_pipelined_requests_are_answered_and_a_flood_of_them_is_dropped(start, dropped):
    connect = start(buffer_mb=1, limits=LimitSettings(request_bytes=500_000))
    caller, answers = connect(REQUEST * 50), b""
    while answers.count(b"HTTP/1.1 200 OK") < 50:
        answers += caller.recv(4096) or pytest.fail("closed")
    flood = connect(REQUEST * 1000)
    wait_for(lambda: not flood.is_open, seconds=25)
    assert dropped() == {"too_many_bytes": 1}


@pytest.mark.parametrize(
    ("opening", "endless"),
    [
        (b"GET /", b"a"),
        (b"GET / HTTP/1.1\r\nCookie: ", b"a"),
        (b"GET / HTTP/1.1\r\n", b"a:\r\n"),
        (b"POST /predict HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer: ", b"a"),
    ],
    ids=["path", "one header", "many headers", "trailer"],
)
def test_endless_headers_are_refused(start, dropped, opening, endless):
    caller = start()(opening)
    for _ in range(100):
        if select.select([caller.offer(endless * 4096)], [], [], 0.01)[0]:
            break
    assert caller.answer()[0] == 431
    assert dropped() == {"large_headers": 1}


@pytest.mark.parametrize(("hard", "soft", "fitting"), [(2000, 1256, 1000), (1024, 1024, 768)])
def test_the_limit_on_open_files_is_raised_or_else_bounds_the_connections(monkeypatch, caplog, hard, soft, fitting):
    limits = [(512, hard)]  # a process can never raise its real hard limit again
    monkeypatch.setattr("resource.getrlimit", lambda _: limits[-1])
    monkeypatch.setattr("resource.setrlimit", lambda _, pair: limits.append(pair))
    assert (connections._allow_open_files(1000), limits[-1]) == (fitting, (soft, hard))
    assert ("open files" in caplog.text) == (fitting < 1000)
