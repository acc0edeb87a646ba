"""`serve` as a process: starting, following, overload and stopping."""

import http.client
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from onnstream.model.validation.metrics import Sums
from onnstream.service.http import supervisor
from onnstream.service.http.settings import ServeSettings
from onnstream.stream.following.cache import private_cache
from onnstream.stream.status import Status, Totals
from onnstream.stream.store.orders import Pin
from tests.support.commands import call
from tests.support.processes import add_users_modules, free_port, has_ended, wait_for, write_config
from tests.support.servers import PROBE, Author, serving

pytestmark = pytest.mark.slow


def assert_ends_leaving_nothing(server, folder, ending):
    send, number, status = {"ctrl-c": (os.killpg, signal.SIGINT, 0), "kill": (os.kill, signal.SIGKILL, -9)}[ending]
    children = psutil.Process(server.process.pid).children(recursive=True)
    send(server.process.pid, number)
    assert server.process.wait(60) == status
    wait_for(lambda: all(map(has_ended, children)))
    with pytest.raises(httpx.ConnectError):
        server.get("/healthz")
    assert not list(folder.glob("tmp/onnstream-*"))


@contextmanager
def steady_load(server):
    """Yields the list of answers. A request that fails fails the test."""
    answers, done = [], threading.Event()

    def ask():
        while not done.wait(0.005):
            answers.append(server.predict(features=PROBE))

    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(ask) for _ in range(2)]
        try:
            yield answers
        finally:
            done.set()
        for caller in callers:
            caller.result()


def test_server_follows_its_store_from_empty_through_reloads_a_pin_and_a_new_field_until_it_hangs(tmp_path):
    author = Author(tmp_path / "snapshots")
    with serving(tmp_path) as server:
        refused = server.post("/predict", json={})
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert server.get("/readyz").status_code == server.get("/model").status_code == 503
        assert (server.metric("model_loaded"), server.metric("model_version")) == (0, None)
        server.wait_for_version(author.publish("checkpoint").version)

        with steady_load(server) as answers:
            for kind in ("delta", "delta", "full", "delta"):
                server.wait_for_version(author.publish(kind).version)

            author.store.write_order(Pin(1))
            server.wait_for_version(1)
            for events in (100, 200):
                author.publish("delta")
                author.store.write_status(Status(time.time(), totals=Totals(Sums(events=events)), holds=("pin",)))
                wait_for(lambda events=events: server.metric("progressive_events_total") == events)
            assert server.metric("progressive_hold", reason="pin") == server.metric("model_pinned") == 1
            assert server.metric("model_version") == 1 and server.get("/model").json()["pinned"]

            author.add_field("<script>")
            author.store.remove_order(Pin)
            server.wait_for_version(author.publish("full").version)

        assert "<script>" in server.get("/model").json()["features"]["categorical"]
        assert len({answer["version"] for answer in answers}) > 2
        for answer in answers:
            assert answer["ctr"] == [pytest.approx(author.expected[answer["version"]], abs=1e-5)]

        for name in ("pin.json", "status.json"):
            (tmp_path / "snapshots" / name).unlink(missing_ok=True)
            os.mkfifo(tmp_path / "snapshots" / name)  # opening it blocks, as on a lost network mount
        age, newest = server.metric("model_age_seconds"), max(author.expected)
        wait_for(lambda: server.predict()["version"] == newest and server.metric("model_age_seconds") > age + 1)
    assert server.process.returncode == 0  # neither the requests nor the stop have waited for the store


def test_workers_share_one_table_add_up_their_metrics_and_are_replaced(tmp_path):
    Author(tmp_path / "snapshots").publish()
    add_users_modules(tmp_path)
    with serving(tmp_path, {"workers": 2}) as server:
        wait_for(lambda: server.answers("/readyz"))
        first, second = workers = server.workers()
        tables = [{region.path for region in w.memory_maps() if region.path.endswith("/rows")} for w in workers]
        assert len(tables[0]) == 1 and tables[0] == tables[1]

        for resting in workers:  # so that the other one must answer
            resting.suspend()
            try:
                for _ in range(5):
                    server.predict(candidates=[{}, {}])
            finally:
                resting.resume()
        assert server.metric("predict_requests_total", code="200") == server.metric("predict_seconds_count") == 10
        assert server.metric("predict_candidates_total") == 20
        wait_for(lambda: server.metric("predict_missing_values_total", field="ad") == 20)  # workers write these in bulk

        first.kill()
        second.kill()
        wait_for(lambda: has_ended(first) and has_ended(second))
        server.predict()
        assert server.metric("predict_requests_total", code="200") == 11
        assert_ends_leaving_nothing(server, tmp_path, "kill")


def test_overload_is_refused_and_sigterm_finishes_the_requests_in_flight(tmp_path):
    Author(tmp_path / "snapshots").publish()
    with serving(tmp_path, {"queue_ms": 1}) as server:
        server.wait_for_version(1)
        body = json.dumps({"candidates": [{"ad": 1}] * 5000}).encode()
        connections = [http.client.HTTPConnection("127.0.0.1", server.port, timeout=60) for _ in range(30)]
        for connection in connections:
            connection.request("POST", "/predict", body[:-1], {"Content-Length": len(body)})
        assert server.answers("/healthz")
        *burst, last = connections
        for connection in burst:
            connection.send(body[-1:])
        assert server.answers("/healthz") and server.answers("/metrics")
        responses = [connection.getresponse() for connection in burst]
        assert {(r.status, r.getheader("Retry-After")) for r in responses} == {(200, None), (429, "1")}
        assert server.metric("predict_requests_total", code="429") == sum(r.status == 429 for r in responses)
        server.predict()

        server.process.terminate()
        wait_for(lambda: not server.answers("/healthz"))
        last.send(body[-1:])
        assert len(json.load(last.getresponse())["ctr"]) == 5000
        for connection in connections:
            connection.close()
        assert server.process.wait(60) == 0
    assert not list(tmp_path.glob("tmp/onnstream-*"))


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_leaves_nothing_behind(tmp_path, workers):
    """The tests of two workers and of S3 end with a kill."""
    with serving(tmp_path, {"workers": workers}) as server:
        assert_ends_leaving_nothing(server, tmp_path, "ctrl-c")


def test_the_cache_of_a_killed_server_is_removed_and_that_of_a_live_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "onnstream-serve-killed" / "metrics").mkdir(parents=True)
    with private_cache() as first, private_cache() as second:
        assert set(tmp_path.iterdir()) == {first.root, second.root}


def test_server_needs_only_the_url_of_a_store_on_s3(tmp_path, s3_url):
    author = Author(s3_url)
    author.publish()
    with serving(tmp_path, store={"url": s3_url}) as server:
        server.wait_for_version(author.publish("delta").version)
        assert server.predict(features=PROBE)["ctr"] == [pytest.approx(author.expected[2], abs=1e-5)]
        assert_ends_leaving_nothing(server, tmp_path, "kill")


def test_a_port_in_use_is_one_line_with_the_fix(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        write_config(tmp_path, serve={"port": port})
        (line,) = call(tmp_path, "serve", status=1).stderr.splitlines()
    assert f"127.0.0.1:{port}: Address already in use" in line and "[serve] port" in line


@pytest.mark.parametrize(
    ("host", "tokens", "warns"), [("0.0.0.0", (), True), ("0.0.0.0", ("t",), False), ("localhost", (), False)]
)
def test_listening_beyond_loopback_with_no_token_warns(caplog, host, tokens, warns):
    supervisor._listen(ServeSettings(host=host, port=free_port(), tokens=tokens)).close()
    assert ("no token" in caplog.text) == warns
