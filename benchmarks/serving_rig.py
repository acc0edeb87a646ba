"""Traffic, stores and callers for the serving benchmark."""

import asyncio
import http.client
import json
import multiprocessing
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import uvicorn
from fastapi import FastAPI

from onnstream.model.conversions.learner import Lessons
from onnstream.model.conversions.slots import slots_of
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ConversionModelSettings, ModelSettings, StepSettings, TableSettings
from onnstream.stream.store.store import Store
from onnstream.stream.store.writer import Draft, Writer
from tests.support.processes import free_port, wait_for
from tests.support.servers import Server

CONTEXT = tuple(f"context{n}" for n in range(26))
CANDIDATE = tuple(f"candidate{n}" for n in range(13))
FEATURES = FeatureSettings(label="click", categorical=CONTEXT + CANDIDATE)
NARROW = CONTEXT[:12], CANDIDATE[:4]
IDS_A_FIELD = 2000
CLICK_RATE = 0.25
_random = np.random.default_rng(0)


def rows_of(names, ids):
    """Values of eight hexadecimal digits, like Criteo's."""
    return [{name: f"{value:08x}" for name, value in zip(names, row, strict=True)} for row in ids.tolist()]


def random_rows(names, count):
    return rows_of(names, _random.integers(IDS_A_FIELD, size=(count, len(names))))


def labelled(rows):
    return [row | {"click": int(_random.random() < CLICK_RATE)} for row in rows]


def request_bodies(candidates, shared=CONTEXT, own=CANDIDATE, count=50):
    """Different ones in turn, so that their rows are not all in the processor's cache."""
    queries = ({"features": row, "candidates": random_rows(own, candidates)} for row in random_rows(shared, count))
    return cycle([json.dumps(query).encode() for query in queries])


def choice_bodies(candidates, requests=None):
    """The same auctions for /predict and for /choose, or batches of so many."""
    plain = [json.loads(body) for body in islice(request_bodies(candidates), 50)]
    valued = [
        query | {"values": _random.uniform(0.5, 2, candidates).round(2).tolist(), "seed": f"auction-{number}"}
        for number, query in enumerate(plain)
    ]

    def bodies(queries):
        if requests:
            queries = [{"requests": [*islice(cycle(queries), first, first + requests)]} for first in range(0, 50, 10)]
        return cycle([json.dumps(query).encode() for query in queries])

    return bodies(plain), bodies(valued)


def costly_requests():
    """Each is as large as the default limits allow, for a model with the field `list`."""
    limits = LimitSettings()

    def body(candidate, count):
        return b'{"candidates":[%s]}' % b",".join([json.dumps(candidate, separators=(",", ":")).encode()] * count)

    each = limits.request_bytes // limits.candidates
    yield "10,000 candidates with lists of 95 numbers", body({"list": [*range(100, 195)]}, limits.candidates)
    yield "lists of 130,000 numbers", body({"list": [*range(130_000)]}, 4)
    yield "10,000 candidates with lists of 100 fractions", body({"list": [0.5] * (each // 4 - 4)}, limits.candidates)
    yield "lists of 250,000 fractions", body({"list": [0.5] * 250_000}, 4)
    yield "lists written as text", body({"list": str([f"{n}" for n in range(90_000)])}, 4)
    yield "10,000 candidates with 23 fractions each", body(dict.fromkeys(CONTEXT[:23], 0.5), limits.candidates)


def vowpal_lines(candidates):
    def line(row):
        return "| " + " ".join(f"{field}x{value}" for field, value in enumerate(row.values())) + "\n"

    queries = map(json.loads, islice(request_bodies(candidates), 20))
    return cycle(
        ["".join(line(query["features"] | each) for each in query["candidates"]).encode() for query in queries]
    )


@contextmanager
def vowpal_daemon():
    """A function that times some lines. Its package has no program, so its driver is run from Python."""
    port, driver = free_port(), "import sys, vowpalwabbit; vowpalwabbit.Workspace(arg_list=sys.argv[1:]).run_parser()"
    arguments = f"--quiet -t -b 24 -q :: --daemon --foreground --num_children 1 --port {port}"
    with subprocess.Popen([sys.executable, "-c", driver, *arguments.split()], start_new_session=True) as daemon:
        try:
            with socket.socket() as connection:
                wait_for(lambda: not connection.connect_ex(("127.0.0.1", port)), 30)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

                def ask(lines):
                    awaited, started = lines.count(b"\n"), time.perf_counter()
                    connection.sendall(lines)
                    while awaited:
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                        answer = connection.recv(1 << 16)
                        assert answer
                        awaited -= answer.count(b"\n")
                    return time.perf_counter() - started

                yield ask
        finally:
            os.killpg(daemon.pid, signal.SIGKILL)


class Snapshots:
    """A store, and snapshots exported ahead of time: a replica doesn't share its machine with a learner."""

    def __init__(self, url, preset, events, features=FEATURES, with_conversions=False):
        model, table = ModelSettings(preset=preset), TableSettings(memory_mb=256, admit_after=1)
        conversions = ConversionModelSettings() if with_conversions else None
        self._learner = ModelLearner(features, model, table, StepSettings(device="cpu", threads=1), conversions)
        self._full, self._delta = self._draft("full", events), self._draft("delta", events // 20)
        self.store = Store(str(url))
        self._writer = Writer(self.store, keep_days=1)
        self.publish()

    def publish(self):
        """A delta, or a new base where a learner would write one."""
        return self._writer.write(self._delta if self._writer.takes_delta else self._full)

    def _draft(self, kind, events):
        learner = self._learner
        learner.learn(
            batch := Encoder(learner.features)
            .encode_records(labelled(random_rows(learner.features.fields, events)))
            .batch
        )
        if learner.conversions:
            learner.conversions.learn(Lessons(slots_of(batch), np.zeros(events, int), batch.labels > 0, batch.weights))
        return Draft(kind, self._learner.export(kind), None, self._learner.events)


@contextmanager
def caller(port, path="/predict"):
    """A function that times one request on a kept connection. Any status but 200 is an error."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:

        def call(body):
            started = time.perf_counter()
            connection.request("POST", path, body)
            response = connection.getresponse()
            answer = response.read()
            seconds = time.perf_counter() - started
            assert response.status == 200, answer
            return seconds

        yield call


def closed_load(port, path, bodies, connections, seconds):
    """Each connection sends its next request when it has an answer. Returns how many were answered, all with 200."""
    head = b"POST %s HTTP/1.1\r\nHost: bidder\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    requests, answered = (head % (path.encode(), len(body)) + body for body in bodies), 0
    with selectors.DefaultSelector() as waiting, ExitStack() as stack:
        for _ in range(connections):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            waiting.register(connection, selectors.EVENT_READ)
            connection.sendall(next(requests))
        end = time.monotonic() + seconds
        while connections:
            for ready, _ in waiting.select():
                answer = b""
                while not answer.endswith(b"}"):  # no answer here has an object inside it
                    answer += (piece := ready.fileobj.recv(1 << 16))
                    assert piece
                assert answer.startswith(b"HTTP/1.1 200"), answer
                answered += 1
                if time.monotonic() < end:
                    ready.fileobj.sendall(next(requests))
                else:
                    connections -= 1
    return answered


def processor_seconds(pid):
    """Of a process and of all that it has started."""
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))


async def open_load(port, bodies, rate, seconds):
    """Sends at a fixed rate, however slow the answers. Returns each status, and its time since it was due."""
    idle = []

    async def send(due, body):
        await asyncio.sleep(due - time.perf_counter())
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"POST /predict HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        idle.append((reader, writer))
        return int(head.split()[1]), time.perf_counter() - due

    start = time.perf_counter() + 0.2
    results = await asyncio.gather(*(send(start + n / rate, next(bodies)) for n in range(int(rate * seconds))))
    for _, writer in idle:
        writer.close()
    return results


@contextmanager
def other_release(program, store, folder):
    """The port on which another installation's `onnstream` serves the store, with its default settings."""
    port = free_port()
    settings = {"ONNSTREAM_STORE__URL": store.url, "ONNSTREAM_SERVE__PORT": str(port)}
    log = Path(folder, "serve.log")
    with (
        log.open("w") as output,
        subprocess.Popen([program, "serve"], cwd=folder, env=os.environ | settings, stderr=output) as process,
    ):
        try:
            process.log = log
            with Server(port, process) as server:
                wait_for(lambda: server.answers("/readyz"))
            yield port
        finally:
            process.terminate()


class EmptyServer(NamedTuple):
    port: int
    process: multiprocessing.Process


@contextmanager
def empty_server(with_fastapi):
    """uvicorn, answering `{}` from a FastAPI route, or else from a bare ASGI function that does not read the body."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_serve_nothing, args=(listener, with_fastapi))
        process.start()
        try:
            yield EmptyServer(listener.getsockname()[1], process)
        finally:
            process.kill()
            process.join()


def _serve_nothing(listener, with_fastapi):
    app = FastAPI()

    @app.post("/predict")
    async def nothing():
        return {}

    async def bare(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"{}"})

    config = uvicorn.Config(
        app if with_fastapi else bare,
        loop="uvloop",
        http="httptools",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=600,
    )
    uvicorn.Server(config).run([listener])
