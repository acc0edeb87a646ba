"""Runs the real commands on made-up events, so that every kernel of the default model gets compiled.

A kernel is compiled for the types of its arguments, and not for the fields' names or number. So this has each kind of
field, format and request once. Everything listens on loopback. It needs the extras `demo` and `onnx`.
"""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from kafka import KafkaProducer

from onnstream.service.config import load_config
from onnstream.stream.kafka.embedded import embedded_broker

Sections = dict[str, dict[str, Any]]

HOST = "127.0.0.1"
_ONNSTREAM = [sys.executable, "-P", "-m", "onnstream"]
_MOST_SECONDS = 1200  # an image may be built under emulation
_IDS = 30_000  # more than the table holds, so that some are evicted
_COMMON: Sections = {
    "table": {"memory_mb": 1, "history_mb": 1},
    "learn": {"device": "cpu", "threads": 1, "metrics_port": 0},
    "store": {"every_seconds": 1},
}
EVERY_KIND: Sections = {
    "features": {
        "label": "click",
        "categorical": ["user", "country", "device", "site", "ad", "hour(time)"],
        "numeric": ["price"],
        "scaled": ["position"],
        "multi_valued": ["interest", "advertiser"],
        "time": "time",
        "history": ["ad", ["user", "ad"]],
        "logged_ctr": "true_ctr",
    },
    "monitor": {"fields": ["device"]},
    "join": {},
    "conversions": {"topic": "conversions", "window_seconds": 86_400, "table_mb": 1},
}
ONE_FIELD: Sections = {"features": {"label": "click", "categorical": ["ad"]}}
MARKET: Sections = {"features": {"label": "click", "categorical": ["slot", "ad"], "propensity": "propensity"}}

_AVRO_FIELDS = [{"name": "ad", "type": "string"}, {"name": "click", "type": "int"}]
_SCHEMAS = {
    1: {"schema": json.dumps({"type": "record", "name": "Event", "fields": _AVRO_FIELDS})},
    2: {"schemaType": "PROTOBUF", "schema": 'syntax = "proto3"; message Event { string ad = 1; int32 click = 2; }'},
}
# An event in Avro, in Protobuf, in JSON and in a JSON array.
_MESSAGES = [b"\0\0\0\0\1\2a\2", b"\0\0\0\0\2\0\n\1a\x10\1", b'{"ad":"a","click":1}', b'[{"ad":1,"click":0}]']
_REQUEST = {"features": {"interest": ["a", "b"], "price": 1.5}, "candidates": [{"ad": 1, "other": 1}, {"ad": "a"}]}
_CALLS = [
    ("/predict", _REQUEST),
    ("/predict", {"features": _REQUEST["features"]}),
    ("/predict/batch", {"requests": [_REQUEST, {}]}),
    ("/explain", _REQUEST),
    ("/predict", _REQUEST | {"spread": True}),
    ("/choose", _REQUEST | {"values": [1, 2], "seed": "a"}),
]


def rehearse(folder: Path) -> None:
    with embedded_broker() as broker, _registry(folder / "registry") as registry:
        joined = configure(folder / "joined", EVERY_KIND, bootstrap_servers=broker)
        for traffic in (["--events=20000", "--days=3"], ["--events=1000"]):  # the second learner resumes
            _run(joined, "simulate", *traffic)
            _run(joined, "learn", "--stop-at-end")
        _serve(joined)
        _run(joined, "export", "model.onnx", "--candidate-fields=ad", "--max-ids=100")

        tired = configure(folder / "tired", {"features": EVERY_KIND["features"]}, bootstrap_servers=broker)
        _run(tired, "simulate", "--events=2000", "--days=1", "--output=events.jsonl")
        _run(tired, "train", "events.jsonl", "--holdout=0.2")  # which reads history as a server does

        mixed = configure(
            folder / "mixed", ONE_FIELD, bootstrap_servers=broker, topic="mixed", schema_registry=registry
        )
        (mixed / "events.csv").write_text("ad,click\n" + "".join(f"{ad},1\n{ad},0\n" for ad in range(_IDS)))
        _run(mixed, "train", "events.csv")
        with KafkaProducer(bootstrap_servers=broker) as producer:
            for message in _MESSAGES * 200:
                producer.send("mixed", message)
        _run(mixed, "learn", "--stop-at-end")
        _serve(mixed)

        market = configure(folder / "market", MARKET, bootstrap_servers=broker)
        _run(market, "simulate", "--market", "--ctr=0.1", "--events=1000", "--output=choices.jsonl")
        _run(market, "evaluate", "choices.jsonl", "--learn")


def configure(folder: Path, sections: Sections, **kafka: str) -> Path:
    with socket.create_server((HOST, 0)) as placeholder:
        serve = {"host": HOST, "port": placeholder.getsockname()[1]}
    lines = []
    for section, keys in (_COMMON | sections | {"kafka": kafka, "serve": serve}).items():
        lines += [f"[{section}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    folder.mkdir()
    (folder / "onnstream.toml").write_text("\n".join(lines))
    return folder


def _run(folder: Path, *arguments: str) -> None:
    subprocess.run([*_ONNSTREAM, *arguments], cwd=folder, check=True)


@contextmanager
def _registry(folder: Path) -> Iterator[str]:
    (by_id := folder / "schemas" / "ids").mkdir(parents=True)
    for number, schema in _SCHEMAS.items():
        (by_id / str(number)).write_text(json.dumps(schema))
    with ThreadingHTTPServer((HOST, 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{HOST}:{server.server_port}"
        server.shutdown()


def _serve(folder: Path) -> None:
    port = load_config(folder / "onnstream.toml").serve.port
    with subprocess.Popen([*_ONNSTREAM, "serve"], cwd=folder) as server:
        try:
            deadline = time.monotonic() + _MOST_SECONDS
            while _status_of(port, "/readyz") != http.HTTPStatus.OK:
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit("The rehearsal's server did not become ready")
                time.sleep(0.2)
            for path, request in _CALLS:
                if (status := _status_of(port, path, request)) != http.HTTPStatus.OK:
                    sys.exit(f"The rehearsal's server answered {path} with {status}")
        finally:
            server.terminate()


def _status_of(port: int, path: str, request: object = None) -> int | None:
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=_MOST_SECONDS)) as server:
        server.request("POST" if request else "GET", path, json.dumps(request) if request else None)
        return server.getresponse().status
    return None


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rehearse(Path(scratch))
