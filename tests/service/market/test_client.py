"""What a bidder does about answers that a real server can't be made to give on cue."""

import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from onnstream.model.errors import Failure
from onnstream.service.http.settings import ServeSettings
from onnstream.service.market import client
from onnstream.service.market.client import ServerClient, Stopped, url_of
from tests.support.processes import free_port

ANSWER = 200, json.dumps({"responses": [{"version": 7}]})
NO_MODEL = 503, json.dumps({"detail": "no model is loaded yet"})
HANG_UP, CUT_SHORT = (None, ""), (200, None)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.001)


@contextmanager
def client_of(*script):
    """The server gives these answers in turn, and must be asked for them all."""
    left = list(script)

    class Scripted(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = left.pop(0)
            if status:
                self.send_response(status)
                self.send_header("Content-Length", 99 if body is None else len(body))
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write((body or "").encode())

    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with closing(ServerClient(f"http://127.0.0.1:{server.server_port}", threading.Event())) as connected:
            yield connected
        server.shutdown()
    assert not left


def test_an_overload_a_proxy_and_a_restart_are_waited_out():
    with client_of((429, "{}"), (503, "<html>"), CUT_SHORT, HANG_UP, NO_MODEL, ANSWER) as server:
        assert server.ask("/choose", [{}])[0].version == 7


def test_a_server_that_has_had_time_to_load_is_believed_to_have_no_model(monkeypatch):
    monkeypatch.setattr(client, "_LOADING_SECONDS", 0)
    with client_of((503, "<html>"), NO_MODEL) as server:
        assert server.ask("/choose", [{}]) is None


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((404, '{"detail": "Not\\n\\u001bFound"}'), "HTTP 404: NotFound.*--url"),
        ((307, ""), "HTTP 307"),
        ((200, "<html>"), "as onnstream does"),
        ((200, '{"responses": []}'), "as onnstream does"),
    ],
)
def test_another_kind_of_server_is_named_at_once(answer, words):
    with client_of(answer) as server, pytest.raises(Failure, match=words):
        server.ask("/choose", [{}])


def test_waiting_ends_with_the_patience_or_a_stop():
    url, stopping = f"http://127.0.0.1:{free_port()}", threading.Event()
    with pytest.raises(Failure, match=r"Connection refused.*onnstream serve"):
        ServerClient(url, stopping, patience_seconds=0).ask("/choose", [{}])
    stopping.set()
    with pytest.raises(Stopped):
        ServerClient(url, stopping).ask("/choose", [{}])


@pytest.mark.parametrize(
    ("host", "reached"), [("0.0.0.0", "127.0.0.1"), ("::", "[::1]"), ("::1", "[::1]"), ("localhost", "localhost")]
)
def test_the_address_that_a_server_listens_on_gives_its_url(host, reached):
    assert url_of(ServeSettings(host=host, port=81)) == f"http://{reached}:81"
