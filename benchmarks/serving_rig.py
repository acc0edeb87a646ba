"""Traffic, stores and callers for the serving benchmark."""

import asyncio
import http.client
import json
import multiprocessing
import socket
import time
from contextlib import closing, contextmanager
from itertools import cycle

import numpy as np
import uvicorn
from fastapi import FastAPI

from model.encoding.encoder import Encoder
from model.encoding.settings import FeatureSettings
from model.learner import Learner
from model.settings import ModelSettings, StepSettings, TableSettings
from stream.store.store import Store
from stream.store.writer import Draft, Writer

CONTEXT = tuple(f"context{n}" for n in range(26))
CANDIDATE = tuple(f"candidate{n}" for n in range(13))
FEATURES = FeatureSettings(label="click", categorical=CONTEXT + CANDIDATE)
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


def request_bodies(candidates):
    """Different ones in turn, so that their rows are not all in the processor's cache."""
    queries = ({"features": row, "candidates": random_rows(CANDIDATE, candidates)} for row in random_rows(CONTEXT, 50))
    return cycle([json.dumps(query).encode() for query in queries])


class Snapshots:
    """A store, and snapshots exported ahead of time: a replica doesn't share its machine with a learner."""

    def __init__(self, url, preset, events):
        model, table = ModelSettings(preset=preset), TableSettings(memory_mb=256, admit_after=1)
        self._learner = Learner(FEATURES, model, table, StepSettings(device="cpu", threads=1))
        self._full, self._delta = self._draft("full", events), self._draft("delta", events // 20)
        self.store = Store(str(url))
        self._writer = Writer(self.store, keep_days=1)
        self.publish()

    def publish(self):
        """A delta, or a new base where a learner would write one."""
        return self._writer.write(self._delta if self._writer.takes_delta else self._full)

    def _draft(self, kind, events):
        self._learner.learn(Encoder(FEATURES).encode_records(labelled(random_rows(FEATURES.fields, events))).batch)
        return Draft(kind, self._learner.export(kind), None, self._learner.events)


@contextmanager
def caller(port):
    """A function that times one request on a kept connection. Any status but 200 is an error."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:

        def call(body):
            started = time.perf_counter()
            connection.request("POST", "/predict", body)
            response = connection.getresponse()
            answer = response.read()
            seconds = time.perf_counter() - started
            assert response.status == 200, answer
            return seconds

        yield call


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
def empty_server():
    """The port of a FastAPI route that does nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_serve_nothing, args=(listener,))
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def _serve_nothing(listener):
    app = FastAPI()

    @app.post("/predict")
    async def nothing():
        return {}

    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)).run([listener])
